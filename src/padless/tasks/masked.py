"""Masked tokens, and whether the second part of a pair follows the first."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from padless.encoding.ready import NO_LABEL
from padless.loading.batch import MicroBatch
from padless.models.encoders import first_position, pair_head
from padless.planning.pieces import places_in_runs
from padless.planning.reading import PAIR_LOSS, Tokens
from padless.store.index import Integers
from padless.tasks.network import Network, Sums, token_inputs


class MaskedNetwork(Network):
    task, reads_ahead = "masked", True

    def sample(self, lengths: Integers, draws: np.random.Generator) -> Tokens:
        config, places = self.model.config, places_in_runs(lengths)
        # RoBERTa gives its padding token no position, and no piece holds one.
        ids, labels = draws.choice(np.setdiff1d(range(config.vocab_size), config.pad_token_id or 0), (2, len(places)))
        types, pairs = (places > lengths.repeat(lengths) // 2).astype(np.int64), np.arange(len(lengths)) % 2
        labels[places % 2 == 0] = NO_LABEL
        return Tokens(lengths, ids, labels, types, pairs if pair_head(self.model) else None)

    def alone(self, piece: Tokens) -> Tensor:
        ids, types = (torch.from_numpy(x)[None].to(self.model.device) for x in (piece.ids, piece.types))
        loss = self._stock_loss(piece, **self._typed(types))
        if piece.pairs is None:
            return loss
        logits = pair_head(self.model)(self.model.base_model(input_ids=ids, **self._typed(types))[0])
        return loss + F.cross_entropy(logits.float(), ids.new_tensor(piece.pairs))

    def _scored(self, batch: MicroBatch) -> tuple[Tensor, Sums]:
        inputs, states = token_inputs(batch, first_position(self.model)), []
        if batch.token_type_ids is not None:
            inputs |= self._typed(batch.token_type_ids.view_as(inputs["input_ids"]))

        def narrow(_body: Any, _arguments: Any, output: Any) -> None:
            """All that follows the body sees the targets alone."""
            states.append(output.last_hidden_state.flatten(0, 1))
            output.last_hidden_state = states[0].index_select(0, batch.target_places)[None]

        with self.model.base_model.register_forward_hook(narrow):
            scored = self._outputs(inputs)
        if PAIR_LOSS not in batch.counts:
            return scored, {}
        logits = pair_head(self.model)(states[0].index_select(0, batch.pair_places)[:, None]).float()
        return scored, {
            PAIR_LOSS: F.cross_entropy(logits, batch.pair_labels, reduction="sum"),
            "next_sentence_accuracy": (logits.argmax(1) == batch.pair_labels).sum(dtype=torch.float32),
        }

    def _typed(self, types: Tensor) -> dict[str, Tensor]:
        """RoBERTa, DistilBERT and ModernBERT tell the parts of a pair by the separator alone."""
        return {"token_type_ids": types} if getattr(self.model.config, "type_vocab_size", 0) > 1 else {}
