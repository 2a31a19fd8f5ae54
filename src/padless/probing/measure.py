"""The loss and gradients of a few pieces, through a network or one at a time through the stock model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from padless.config.options import Precision
from padless.encoding.ready import NO_LABEL
from padless.loading.batch import collate
from padless.planning.micro import Layout
from padless.planning.reading import Tokens
from padless.tasks.network import Network, autocast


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


def alone(network: Network, pieces: Tokens, precision: Precision) -> Measurement:
    def loss(piece: int) -> Tensor:
        with autocast(network.model.device, precision):
            return network.alone(pieces[piece : piece + 1])

    return _measure(network, map(loss, range(len(pieces.lengths))))


def together(network: Network, pieces: Tokens, layout: Layout) -> Measurement:
    sums = network(collate(pieces, counts := pieces.counts(), layout, network.model.device))
    return _measure(network, [torch.stack([sums[name] for name in counts]).sum()])


def _measure(module: nn.Module, losses: Iterable[Tensor]) -> Measurement:
    """Each loss goes back before the next is made, so that one graph exists at a time."""
    try:
        total = 0.0
        for loss in losses:
            loss.backward()
            total += loss.item()
        return Measurement(total, [parameter.grad for parameter in module.parameters()])
    finally:
        module.zero_grad()


def leaks(network: Network, pieces: Tokens, layout: Layout) -> bool:
    """Whether the second piece's loss depends at all on the others' tokens. A leak may start faint, and be learnt."""
    embedded: list[Tensor] = []
    is_second = np.arange(len(pieces.lengths)).repeat(pieces.lengths) == 1
    batch = collate(
        replace(pieces, labels=np.where(is_second, pieces.labels, NO_LABEL)), {}, layout, network.model.device
    )
    model = network.model.get_encoder() if batch.source else network.model
    with model.get_input_embeddings().register_forward_hook(lambda _, __, out: embedded.append(out.requires_grad_())):
        loss = network(batch)["loss"]
    others = (batch.source or batch).segment_ids != 1  # An encoder-decoder's first embeddings are its sources'.
    gradients = torch.autograd.grad(loss, embedded[:1] if batch.source else embedded, materialize_grads=True)
    return any(gradient.flatten(0, -2)[others].any() for gradient in gradients)


@torch.no_grad()
def reads_ahead(model: Any, ids: Tensor) -> bool:
    """Whether the first token's logits depend on later tokens."""
    rows = torch.stack([ids, ids[:1].expand(len(ids))]).to(model.device)
    first, second = model(input_ids=rows, use_cache=False)[0][:, 0]
    return bool((first - second).norm() > 1e-4 * first.norm())
