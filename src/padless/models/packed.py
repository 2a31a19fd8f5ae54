"""A transformers model as a task sees it. The calls and their results are the same in every layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.batching.micro_batch import MicroBatch, Targets
from padless.config.options import Precision
from padless.models.adapters import hf_lm_head, trained_rows
from padless.models.balance import (
    BALANCE_LOSS,
    EXPERT_LOAD,
    ROUTER_PROBABILITIES,
    Routing,
    balance_coefficient,
    balance_share,
)
from padless.models.devices import DTYPES
from padless.models.kinds.base import ModelKind, PassOptions
from padless.models.layers import is_compiled
from padless.nn.context_parallel import ALONE, ContextGroup
from padless.nn.cross_entropy import CrossEntropy, Observer, chunked_cross_entropy, cross_entropy
from padless.nn.divergence import Divergence, DivergenceSettings, divergence
from padless.nn.head import LinearHead, LogitFunction, LogitRule, map_logits
from padless.nn.trunks import TrunkState, close_trunk, trunk_tensors

Sums = dict[str, Tensor]
LossFunction = Callable[["PackedModel", MicroBatch], Sums]


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    # No cache: it would keep a cast copy of every layer of a sharded model.
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32", cache_enabled=False)


def step_share(sums: Sums, counts: Mapping[str, int]) -> Tensor:
    """Return a micro-batch's part of its step's loss: each sum that has a count, over that count."""
    return torch.stack([sums[name] / max(1, count) for name, count in counts.items()]).sum()


@dataclass(frozen=True)
class PackedOutput:
    """One forward pass, up to the vocabulary head. Its methods run the head, on the targets alone and in chunks."""

    hidden_states: Tensor | None  # [len(hidden_indices), hidden], if `PackedModel.run` was given those.
    _at_targets: Tensor  # What enters `_head` or, if there is none, the logits. For this rank's share of the targets.
    _target_ids: Tensor
    _head: LinearHead | None
    _gain: Tensor | float
    _observer: Observer | None
    _context: ContextGroup

    def cross_entropy(self, *, z_loss: float = 0.0, label_smoothing: float = 0.0) -> CrossEntropy:
        """Return the targets' cross-entropy. It is quicker than `token_logprobs`, but only its sum has a gradient."""
        targets = len(self._target_ids)
        ids = self._target_ids[self._context.own(targets)]
        settings: dict[str, Any] = {"z_loss": z_loss, "label_smoothing": label_smoothing, "observer": self._observer}
        with torch.autocast(self._at_targets.device.type, enabled=False):
            # The chunked head keeps a gradient as large as its weight, for which a trunk has no use while it waits.
            if self._head is None or not len(ids):
                own = cross_entropy(self._map_own_logits(lambda logits, _: logits), ids, **settings)
            else:
                own = chunked_cross_entropy(self._at_targets, ids, self._head, gain=self._gain, **settings)
        hits = own.hits if torch.is_grad_enabled() else self._context.join(own.hits, targets)
        return CrossEntropy(self._context.sum(own.total), self._context.join(own.per_target, targets), hits)

    def divergence(self, teacher: "PackedOutput", settings: DivergenceSettings) -> Divergence:
        """Return the KL divergence from the `teacher`'s pass over the same micro-batch. Only its sum has a gradient."""
        targets = len(self._target_ids)
        ids = self._target_ids[self._context.own(targets)]
        with torch.autocast(self._at_targets.device.type, enabled=False):
            head = self._head if len(ids) else None  # As for the cross-entropy.
            states = self._at_targets if head else self._map_own_logits(lambda logits, _: logits)
            own = divergence(states, head, teacher._at_targets, teacher._head, ids, settings, gain=self._gain)
        return Divergence(self._context.sum(own.total), self._context.join(own.figures, targets))

    def token_logprobs(self, temperature: float = 1.0) -> Tensor:
        """Return [targets]: each target's log-probability, in fp32. A loss may be any function of them."""

        def of_chunk(logits: Tensor, chunk: slice) -> Tensor:
            scaled = logits if temperature == 1 else logits / temperature
            return -F.cross_entropy(scaled, self._target_ids[chunk], reduction="none")

        return self.map_logits(of_chunk)

    def map_logits(self, function: LogitFunction) -> Tensor:
        """Return `function(logits, chunk)` for each chunk of the targets, concatenated. It runs again in backward."""
        targets = len(self._target_ids)
        first = self._context.own(targets).start
        own = self._map_own_logits(
            lambda logits, chunk: function(logits, slice(first + chunk.start, first + chunk.stop))
        )
        return self._context.join(own, targets)

    def _map_own_logits(self, function: LogitFunction) -> Tensor:
        if self._head is None:
            return function(self._at_targets.float(), slice(0, len(self._at_targets)))
        return map_logits(self._at_targets, self._head, function)


@dataclass(frozen=True)
class Teacher:
    """A frozen model that reads another's micro-batches. As no submodule of it, it is in no checkpoint or optimizer."""

    packed: "PackedModel"

    @torch.no_grad()
    def run(self, batch: MicroBatch) -> PackedOutput:
        """Run it once, without gradients. Before the other model's run, its activations add nothing to the peak."""
        outputs = []

        def keep_output(model: PackedModel, batch: MicroBatch) -> Sums:
            outputs.append(model.run(batch))
            return {}

        self.packed(batch, keep_output)
        return outputs[0]


class PackedModel(nn.Module):
    """The one module that DDP or FSDP wraps, so every loss is computed inside its `forward`."""

    def __init__(
        self,
        model: PreTrainedModel,
        kind: ModelKind,
        rule: LogitRule | None,
        precision: Precision = "fp32",
        balance: float | None = None,
    ) -> None:
        """Without a `rule`, the model's own head computes the logits. `balance` replaces the config's coefficient."""
        super().__init__()
        self.model = model
        self.kind = kind
        self.rule = kind.prepare(model, rule)
        self.precision = precision
        self.balance = balance_coefficient(model) if balance is None else balance
        self.counts_load = bool(self.balance)  # On a mixture's experts, in training. A balance loss needs it.
        self.context = ALONE  # The ranks that share each micro-batch. A task sees all of it, and all results, on each.
        self.teacher: Teacher | None = None  # For a task that names one.
        self.observer: Observer | None = None
        self.computes_all_tokens = False  # Even the states that no loss depends on.
        self.compiles_head = is_compiled(model)
        self._loss_scale: Tensor | float = 1.0
        self._runs = 0  # On the current micro-batch.
        self._routings: list[Routing] = []  # Of those runs.

    def forward(self, batch: MicroBatch, loss_function: LossFunction, loss_scale: Tensor | float = 1.0) -> Sums:
        """Return the function's sums, under autocast, and in training those that `with_balance_loss` needs.

        The sums are not scaled: `loss_scale` only tells what their means will be multiplied by. Those of a trunk are
        zeros, which get their graph only from the micro-batch that closes it.
        """
        if batch.closes:
            if self.teacher:
                batch.closes.states.pop(self.teacher.packed, None)
            return close_trunk(batch.closes, self)
        if batch.opens:
            batch.opens.states[self] = TrunkState(batch.opens.size)
        self._runs = 0
        self._loss_scale = loss_scale
        self._routings = []
        with autocast(batch.input_ids.device, self.precision):
            sums = loss_function(self, batch)
        if self._routings:
            sums[EXPERT_LOAD] = torch.stack([routing.load for routing in self._routings]).mean(0)
        if self._routings and self.balance:
            sums[ROUTER_PROBABILITIES] = torch.stack([routing.probabilities for routing in self._routings]).mean(0)
        self._routings = []
        sums = {name: self.context.once(value) for name, value in sums.items()}
        if batch.opens:
            batch.opens.states[self].sums = sums
            return {name: value.detach().requires_grad_(value.requires_grad) for name, value in sums.items()}
        return sums

    def with_balance_loss(self, sums: Sums, load: Tensor, count: int) -> Sums:
        """Return the sums with their part of the balance loss of the tokens in `load`, whose "loss" has this count."""
        sums = dict(sums)
        sums[BALANCE_LOSS] = balance_share(self.model, sums.pop(ROUTER_PROBABILITIES), load) * count
        sums["loss"] = sums["loss"] + self.balance * sums[BALANCE_LOSS]
        return sums

    def run(self, batch: MicroBatch, hidden_indices: Tensor | None = None) -> PackedOutput:
        """Run the model once. `hidden_indices` are tokens whose last hidden states the loss needs too."""
        self._runs += 1
        with trunk_tensors(batch, self, self._runs) as trunks:
            options = PassOptions(
                skips_head=self.rule is not None,
                hidden_indices=hidden_indices,
                routing=self.training and self.counts_load,
                balances=bool(self.balance),
                all_tokens=self.computes_all_tokens or self.context.spreads_tokens,
                trunks=trunks,
                context=self.context,
            )
            output = self.kind.run(self.model, self._with_own_targets(batch), options)
        if output.routing:
            self._routings.append(output.routing)
        gain = self._loss_scale / max(1, batch.counts.get("loss", 1))
        return PackedOutput(
            output.hidden_states, output.at_targets, batch.targets.ids, self._head(), gain, self.observer, self.context
        )

    def classify(self, batch: MicroBatch) -> Tensor:
        """Run a classifier once, and return its logits in fp32: [num_sequences, labels], or [targets, labels]."""
        rows = len(batch.targets) if self.kind.classifies_tokens else batch.num_sequences
        return self.context.join(self.run(batch)._at_targets.float(), rows)

    def sum_by_sequence(self, batch: MicroBatch, values: Tensor) -> Tensor:
        """Return [num_sequences]: the sum of `values`, [targets], over each sequence's targets."""
        return values.new_zeros(batch.num_sequences).index_add(0, batch.target_sequences, values)

    def _with_own_targets(self, batch: MicroBatch) -> MicroBatch:
        if not self.context.spreads_tokens:
            return batch
        own = self.context.own(len(batch.targets))
        return replace(batch, targets=Targets(batch.targets.indices[own], batch.targets.ids[own]))

    def _head(self) -> LinearHead | None:
        if self.rule is None:
            return None
        layer = hf_lm_head(self.model)
        bias = self.model.final_logits_bias[0] if self.rule.is_offset else layer.bias
        rows = trained_rows(self.model)
        return LinearHead(layer.weight, bias, self.rule, DTYPES[self.precision], rows, self.compiles_head)
