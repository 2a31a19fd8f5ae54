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

    def __init__(self, model: Any, rule: LogitRule | None, precision: Precision, z_loss: float = 0.0) -> None:
        super().__init__()
        self.model, self.rule, self.precision, self.z_loss = model, rule, precision, z_loss

    def forward(self, batch: MicroBatch, loss_scale: float = 1.0) -> dict[str, Tensor]:
        """Those named in `batch.counts` are trained on, and the others only logged.

        The sums are not scaled; `loss_scale` only tells what their means will be multiplied by.
        """
        with autocast(batch.input_ids.device, self.precision):
            inputs = _inputs(batch)
            outputs = self.model(**inputs).logits if self.rule is None else head_input(self.model, inputs)
        scored, z_loss = outputs.flatten(0, 1).index_select(0, batch.target_places), self.z_loss * self.training
        if self.rule is None:
            each = F.cross_entropy(scored.float(), batch.target_ids, reduction="none")
            total = each.sum() + z_loss * scored.float().logsumexp(1).square().sum() if z_loss else each.sum()
        else:
            head, gain = self.model.get_output_embeddings(), loss_scale / batch.counts.get("loss", 1)
            dtype = DTYPES[self.precision]
            total, each = head_loss(scored, head.weight, head.bias, batch.target_ids, self.rule, dtype, gain, z_loss)
        sums = {"loss": total} | ({"z_loss": (total - each.sum()).detach()} if z_loss else {})
        if batch.label_names:
            labels = batch.label_ids[batch.segment_ids.flatten()[batch.target_places]]
            sums["labels"] = each.new_zeros(len(batch.label_names)).index_add_(0, labels, each.detach())
        return sums


def _inputs(batch: MicroBatch) -> dict[str, Any]:
    if batch.padded:
        rows = (len(batch.lengths), -1)
        mask = (batch.segment_ids >= 0).long()
        return {"input_ids": batch.input_ids.view(rows), "attention_mask": mask.view(rows), "use_cache": False}
    return {
        "input_ids": batch.input_ids.view(1, -1),
        "position_ids": batch.position_ids.view(1, -1),
        "use_cache": False,
        "boundaries": Boundaries(batch.lengths, batch.cu_seqlens),
        # For recurrent layers that take boundaries. The probe finds out whether they do.
        "seq_idx": batch.segment_ids.view(1, -1),
        "cu_seq_lens_q": batch.cu_seqlens,
    }
