"""Next-token prediction."""

import numpy as np
from torch import Tensor

from padless.loading.batch import MicroBatch
from padless.planning.reading import Tokens
from padless.store.index import Integers
from padless.tasks.network import Network, Sums, token_inputs


class CausalNetwork(Network):
    task, reads_ahead = "causal", False

    def sample(self, lengths: Integers, draws: np.random.Generator) -> Tokens:
        ids = draws.integers(self.model.config.get_text_config().vocab_size, size=lengths.sum())
        return Tokens.shifted(ids, ids >= 0, lengths)

    def alone(self, piece: Tokens) -> Tensor:
        return self._stock_loss(piece, use_cache=False)

    def _scored(self, batch: MicroBatch) -> tuple[Tensor, Sums]:
        inputs = token_inputs(batch) | {"use_cache": False}
        if not batch.padded:  # For recurrent layers that take boundaries. The probe finds out whether they do.
            inputs |= {"seq_idx": batch.segment_ids.view(1, -1), "cu_seq_lens_q": batch.cu_seqlens}
        return self._outputs(inputs).index_select(0, batch.target_places), {}
