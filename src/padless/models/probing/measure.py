"""The loss and gradients of a few sequences: together as padless runs them, or alone as transformers does."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.batching.micro_batch import MicroBatch
from padless.batching.planned_batch import PlannedBatch
from padless.config.options import Precision
from padless.data.encoding.ready import NO_LABEL
from padless.models.balance import BALANCE_LOSS, EXPERT_LOAD
from padless.models.head_hooks import logits_of
from padless.models.kinds.classifiers import stand_in_loss
from padless.models.packed import PackedModel, Sums, autocast
from padless.planning.host_batch import HostBatch


@dataclass(frozen=True)
class Errors:
    """Relative errors: of the loss, and of all gradients as one vector."""

    loss: float
    gradient: float


@dataclass(frozen=True)
class Measurement:
    loss: float
    gradients: list[Tensor | None]

    def against(self, reference: "Measurement") -> Errors:
        """Return the errors of this measurement. A missing gradient counts as zero."""
        squared_error = 0.0
        squared_norm = 0.0
        for gradient, expected in zip(self.gradients, reference.gradients, strict=True):
            if gradient is None or expected is None:
                squared_error += _square(gradient) + _square(expected)
            else:
                squared_error += _square(gradient - expected)
            squared_norm += _square(expected)
        return Errors(abs(self.loss / reference.loss - 1), math.sqrt(squared_error / squared_norm))


def _square(gradient: Tensor | None) -> float:
    return 0.0 if gradient is None else torch.linalg.vector_norm(gradient).item() ** 2


def probe_loss(packed: PackedModel, batch: MicroBatch) -> Sums:
    """Return a loss that depends on all that a task can get from the model. No task plays a part in the probe."""
    if not packed.kind.has_vocabulary_head:
        logits = packed.classify(batch)
        at_targets = logits if packed.kind.classifies_tokens else logits[batch.target_sequences]
        return {"loss": stand_in_loss(at_targets, batch.targets.ids)}
    first_tokens = batch.sequence_targets
    output = packed.run(batch, first_tokens.indices if len(first_tokens) else None)
    sums = {"loss": output.cross_entropy().total}
    if output.hidden_states is not None:  # Any smooth function of the states will do, so they are taken for logits.
        sums["hidden_states"] = F.cross_entropy(output.hidden_states.float(), first_tokens.ids, reduction="sum")
    return sums


def alone(packed: PackedModel, sequences: HostBatch, precision: Precision) -> Measurement:
    """Measure the model as transformers runs it, on one sequence at a time."""

    def loss(sequence: HostBatch) -> Tensor:
        with autocast(packed.model.device, precision):
            return packed.kind.reference_loss(packed.model, sequence, packed.rule)

    return _measure(packed, map(loss, _one_by_one(sequences)))


def together(packed: PackedModel, sequences: HostBatch, layout: BatchLayout) -> Measurement:
    """Measure the model as padless runs it in this layout."""
    parts = _one_by_one(sequences) if layout.one_by_one else [sequences]
    return in_batches(packed, map(PlannedBatch, parts), sequences.counts(), layout)


def in_batches(
    packed: PackedModel, batches: Iterable[PlannedBatch], counts: dict[str, int], layout: BatchLayout
) -> Measurement:
    def loss(batch: PlannedBatch) -> Tensor:
        sums = packed(batch.collated(counts, layout, packed.model.device), probe_loss)
        return torch.stack([sums[name] for name in ("loss", "hidden_states") if name in sums]).sum()

    return _measure(packed, map(loss, batches))


@torch.no_grad()
def balance_loss(packed: PackedModel, sequence: HostBatch, layout: BatchLayout) -> float:
    """Return the balance loss that training takes on one sequence, beside any filler. Dropout stays off."""
    batch = collate(sequence, {}, layout, packed.model.device)
    packed.training = True
    try:
        sums = packed(batch, probe_loss)
        return packed.with_balance_loss(sums, sums[EXPERT_LOAD], 1)[BALANCE_LOSS].item()
    finally:
        packed.training = False


def _one_by_one(sequences: HostBatch) -> list[HostBatch]:
    return [sequences[number : number + 1] for number in range(len(sequences.lengths))]


def _measure(module: nn.Module, losses: Iterable[Tensor]) -> Measurement:
    """Return the losses' sum and its gradients. `losses` is lazy, so that one graph exists at a time."""
    try:
        total = 0.0
        for loss in losses:
            loss.backward()
            total += loss.item()
        return Measurement(total, [parameter.grad for parameter in module.parameters()])
    finally:
        module.zero_grad()


def leaks(packed: PackedModel, sequences: HostBatch, layout: BatchLayout) -> bool:
    """Return whether the second sequence's loss depends at all on the others. A faint leak may grow in training."""
    is_second = np.arange(len(sequences.lengths)).repeat(sequences.lengths) == 1
    only_second = replace(sequences, labels=np.where(is_second, sequences.labels, NO_LABEL))
    batch = collate(only_second, {}, layout, packed.model.device)
    embeddings: list[Tensor] = []

    def keep(_module: nn.Module, _arguments: object, output: Tensor) -> None:
        embeddings.append(output.requires_grad_())

    model = packed.model.get_encoder() if batch.source else packed.model
    with model.get_input_embeddings().register_forward_hook(keep):
        loss = packed(batch, probe_loss)["loss"]
    if batch.source:  # An encoder-decoder's first embeddings are its sources'.
        del embeddings[1:]
    is_other = (batch.source or batch).segment_ids != 1
    gradients = torch.autograd.grad(loss, embeddings, materialize_grads=True)
    return any(gradient.flatten(0, -2)[is_other].any() for gradient in gradients)


@torch.no_grad()
def reads_ahead(model: PreTrainedModel, ids: Tensor) -> bool:
    """Return whether the first token's logits, or a body's states of it, depend on later tokens."""
    rows = torch.stack([ids, ids[:1].expand(len(ids))]).to(model.device)
    first, second = logits_of(model(input_ids=rows, use_cache=False))[:, 0]
    return bool((first - second).norm() > 1e-4 * first.norm())
