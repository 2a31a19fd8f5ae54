"""Next-token prediction."""

from typing import Any

import numpy as np
from torch import Tensor

from padless.batching.micro_batch import MicroBatch
from padless.data.store.index import Integers
from padless.models.experts import router_inputs
from padless.models.packed import BALANCE_LOSS, PackedModel, Sums, token_inputs
from padless.planning.host_batch import HostBatch


class CausalNetwork(PackedModel):
    task, reads_ahead = "causal", False

    def sample(self, lengths: Integers, draws: np.random.Generator) -> HostBatch:
        ids = draws.integers(self.model.config.get_text_config().vocab_size, size=lengths.sum())
        return HostBatch.shifted(ids, ids >= 0, lengths)

    def alone(self, sequence: HostBatch) -> Tensor:
        return self._stock_loss(sequence, use_cache=False)

    def _scored(self, batch: MicroBatch) -> tuple[Tensor, Sums]:
        balances = self.training and self.balance != 0
        inputs: dict[str, Any] = token_inputs(batch) | {"use_cache": False} | router_inputs(self.model, wanted=balances)
        if not batch.padded:  # For recurrent layers that take boundaries. The probe finds out whether they do.
            inputs |= {"seq_idx": batch.segment_ids.view(1, -1), "cu_seq_lens_q": batch.cu_seqlens}
        if balances and len(batch.example_ids):  # The balance loss leaves out what the mask does: padding and filler.
            is_real = (batch.segment_ids >= 0) & (batch.segment_ids < len(batch.example_ids))
            inputs["attention_mask"] = is_real.long().view_as(inputs["input_ids"])
        rows, output = self._outputs(inputs)
        sums = {}
        if balances and isinstance(getattr(output, "aux_loss", None), Tensor):
            # A mean over this micro-batch's tokens, which counts in the step by its number of targets.
            sums[BALANCE_LOSS] = output.aux_loss.float() * len(batch.target_ids)
        return rows.index_select(0, batch.target_places), sums
