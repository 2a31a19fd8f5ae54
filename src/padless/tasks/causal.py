"""Next-token prediction."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.attention.boundaries import Boundaries
from padless.config.options import Precision
from padless.loading.batch import MicroBatch
from padless.models.devices import DTYPES
from padless.tasks.head import LogitRule, head_loss
from padless.tasks.tapping import head_input


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    # No cache: it would keep a cast copy of every layer of a sharded model.
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32", cache_enabled=False)


class CausalNetwork(nn.Module):
    """A micro-batch to its named loss sums. Without a `rule`, the stock head computes every logit."""

    def __init__(self, model: Any, rule: LogitRule | None, precision: Precision) -> None:
        super().__init__()
        self.model, self.rule, self.precision = model, rule, precision

    def forward(self, batch: MicroBatch, loss_scale: float = 1.0) -> dict[str, Tensor]:
        """The sums are not scaled; `loss_scale` only tells what their means will be multiplied by."""
        with autocast(batch.input_ids.device, self.precision):
            inputs = _inputs(batch)
            outputs = self.model(**inputs).logits if self.rule is None else head_input(self.model, inputs)
        scored = outputs.flatten(0, 1).index_select(0, batch.target_places)
        if self.rule is None:
            return {"loss": F.cross_entropy(scored.float(), batch.target_ids, reduction="sum")}
        head = self.model.get_output_embeddings()
        dtype, gain = DTYPES[self.precision], loss_scale / batch.counts.get("loss", 1)
        return {"loss": head_loss(scored, head.weight, head.bias, batch.target_ids, self.rule, dtype, gain)}


def _inputs(batch: MicroBatch) -> dict[str, Any]:
    if batch.padded:
        rows = (len(batch.lengths), -1)
        mask = (batch.segment_ids >= 0).long()
        return {"input_ids": batch.input_ids.view(rows), "attention_mask": mask.view(rows), "use_cache": False}
    return {
        "input_ids": batch.input_ids[None],
        "position_ids": batch.position_ids[None],
        "use_cache": False,
        "boundaries": Boundaries(batch.lengths, batch.cu_seqlens),
        # For recurrent layers that take boundaries. The probe finds out whether they do.
        "seq_idx": batch.segment_ids[None],
        "cu_seq_lens_q": batch.cu_seqlens,
    }
