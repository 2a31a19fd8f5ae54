"""The loss and gradients of a few pieces, through a network or one at a time through the stock model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.config.options import Precision
from padless.loading.batch import MicroBatch, collate
from padless.planning.micro import Layout
from padless.tasks.causal import CausalNetwork, autocast


@dataclass(frozen=True)
class Errors:
    """Relative: of the loss, and of all gradients as one vector."""

    loss: float
    gradient: float


@dataclass(frozen=True)
class Measurement:
    loss: float
    gradients: list[Tensor | None]

    def against(self, reference: "Measurement") -> Errors:
        difference = size = 0.0
        for ours, theirs in zip(self.gradients, reference.gradients, strict=True):
            difference += _square(theirs if ours is None else ours if theirs is None else ours - theirs)
            size += _square(theirs)
        return Errors(abs(self.loss / reference.loss - 1), math.sqrt(difference / size))


def _square(gradient: Tensor | None) -> float:
    return 0.0 if gradient is None else torch.linalg.vector_norm(gradient).item() ** 2


def alone(model: Any, pieces: list[Tensor], precision: Precision) -> Measurement:
    def loss(piece: Tensor) -> Tensor:
        with autocast(model.device, precision):
            logits = model(input_ids=piece[None], use_cache=False).logits[0]
        return F.cross_entropy(logits[:-1].float(), piece[1:], reduction="sum")

    return _measure(model, (loss(piece.to(model.device)) for piece in pieces))


def together(network: CausalNetwork, pieces: list[Tensor], layout: Layout) -> Measurement:
    return _measure(network, [network(_batch(network, pieces, layout, scored=slice(None)))["loss"]])


def _batch(network: CausalNetwork, pieces: list[Tensor], layout: Layout, scored: slice) -> MicroBatch:
    ids, lengths = torch.cat(pieces).numpy(), np.array([len(piece) for piece in pieces])
    trained = np.zeros(len(ids), bool)
    trained[scored] = True
    return collate(ids, trained, lengths, {}, layout, network.model.device)


def _measure(module: nn.Module, losses: Iterable[Tensor]) -> Measurement:
    try:
        total = torch.stack(list(losses)).sum()
        total.backward()
        return Measurement(total.item(), [parameter.grad for parameter in module.parameters()])
    finally:
        module.zero_grad()


def leaks(network: CausalNetwork, pieces: list[Tensor], layout: Layout) -> bool:
    """Whether the second piece's loss depends at all on the first's tokens. A leak may start faint, and be learnt."""
    embedded: list[Tensor] = []
    first, table = len(pieces[0]), network.model.get_input_embeddings()
    with table.register_forward_hook(lambda _module, _ids, output: embedded.append(output)):
        loss = network(_batch(network, pieces, layout, scored=slice(first, first + len(pieces[1]))))["loss"]
    return any(gradient.flatten(0, 1)[:first].any() for gradient in torch.autograd.grad(loss, embedded))


@torch.no_grad()
def reads_ahead(model: Any, piece: Tensor) -> bool:
    """Whether the first token's logits depend on later tokens."""
    rows = torch.stack([piece, piece[:1].expand(len(piece))]).to(model.device)
    first, second = model(input_ids=rows, use_cache=False).logits[:, 0]
    return bool((first - second).norm() > 1e-4 * first.norm())
