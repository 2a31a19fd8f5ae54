"""What the networks of all tasks share: a stock model's body, the chunked head, and named sums."""

from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.batching.micro_batch import MicroBatch
from padless.config.options import Precision
from padless.data.store.index import Integers
from padless.models.adapters import hf_lm_head, trained_rows
from padless.models.devices import DTYPES
from padless.models.experts import balance_coefficient
from padless.models.head_hooks import capture_hidden_states, logits_of
from padless.nn.attention.hook import PACKED_ATTENTION
from padless.nn.attention.metadata import AttentionMetadata
from padless.nn.head import LogitRule, Observer, head_loss, logits_loss
from padless.planning.host_batch import HostBatch

Sums = dict[str, Tensor]
BALANCE_LOSS = "balance_loss"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    # No cache: it would keep a cast copy of every layer of a sharded model.
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32", cache_enabled=False)


class PackedModel(nn.Module):
    """A micro-batch to its named loss sums. Without a `rule`, the stock head computes the logits."""

    task: ClassVar[str]
    reads_ahead: ClassVar[bool]  # Whether a token may see those after it.
    attention: ClassVar[str | None] = (
        PACKED_ATTENTION  # What the model is set to for flat batches. None leaves it as it is.
    )

    def __init__(
        self, model: Any, rule: LogitRule | None, precision: Precision, z_loss: float = 0.0, smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.model, self.rule, self.precision, self.z_loss, self.smoothing = model, rule, precision, z_loss, smoothing
        self.balance = balance_coefficient(model)  # What a mixture of experts' balance loss is multiplied by.
        self.observer: Observer | None = None

    def forward(self, batch: MicroBatch, loss_scale: float = 1.0) -> Sums:
        """Those named in `batch.counts` are trained on, and the others only logged.

        The sums are not scaled; `loss_scale` only tells what their means will be multiplied by.
        """
        with autocast(batch.input_ids.device, self.precision):
            scored, sums = self._scored(batch)
        z_loss, smoothing = self.z_loss * self.training, self.smoothing * self.training
        if self.rule is None:
            total, each, hits = logits_loss(scored, batch.target_ids, z_loss, smoothing, self.observer)
        else:
            head, gain = hf_lm_head(self.model), loss_scale / max(1, batch.counts.get("loss", 1))
            bias, dtype = self.model.final_logits_bias[0] if self.rule.is_offset else head.bias, DTYPES[self.precision]
            total, each, hits = head_loss(
                scored,
                head.weight,
                bias,
                batch.target_ids,
                self.rule,
                dtype,
                gain=gain,
                z_loss=z_loss,
                smoothing=smoothing,
                part=trained_rows(self.model),
                observer=self.observer,
            )
        sums = {"loss": total} | sums
        if BALANCE_LOSS in sums:
            sums["loss"] = total + self.balance * sums[BALANCE_LOSS]
        if smoothing:
            sums["cross_entropy"] = each.sum().detach()
        elif z_loss:
            sums["z_loss"] = (total - each.sum()).detach()
        if not torch.is_grad_enabled():
            sums["accuracy"] = hits.sum(dtype=torch.float32)
        if batch.label_names:
            labels = batch.label_ids[batch.segment_ids.flatten()[batch.target_places]]
            values = torch.stack([each.detach(), torch.ones_like(each)])
            sums["labels"] = each.new_zeros(2, len(batch.label_names)).index_add_(1, labels, values).flatten()
        return sums

    def sample(self, lengths: Integers, draws: np.random.Generator) -> HostBatch:
        """Random sequences that use all that the task has."""
        raise NotImplementedError

    def alone(self, sequence: HostBatch) -> Tensor:
        """One sequence's summed losses, from the stock model's own logits."""
        raise NotImplementedError

    def _scored(self, batch: MicroBatch) -> tuple[Tensor, Sums]:
        """`_outputs` at the targets, and any other sums."""
        raise NotImplementedError

    def _outputs(self, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        """Return a row a token, of what enters the head or, without a rule, what leaves it; and the model's output."""
        if self.rule is None:
            output = self.model(**inputs)
            return logits_of(output).flatten(0, 1), output
        hidden, output = capture_hidden_states(self.model, inputs)
        return hidden.flatten(0, 1), output

    def _stock_loss(self, sequence: HostBatch, **inputs: Any) -> Tensor:
        ids, labels = (torch.from_numpy(x).to(self.model.device) for x in (sequence.ids, sequence.labels))
        logits = logits_of(self.model(input_ids=ids[None], **inputs))
        return F.cross_entropy(logits[0].float(), labels, reduction="sum")


def token_inputs(batch: MicroBatch, first_position: int = 0) -> dict[str, Any]:
    """A stock model's arguments in the batch's layout."""
    if batch.padded:
        rows = (len(batch.lengths), -1)
        return {"input_ids": batch.input_ids.view(rows), "attention_mask": (batch.segment_ids >= 0).long().view(rows)}
    return {
        "input_ids": batch.input_ids.view(1, -1),
        "position_ids": batch.position_ids.view(1, -1) + first_position,
        "boundaries": AttentionMetadata(batch.lengths, batch.cu_seqlens),
    }
