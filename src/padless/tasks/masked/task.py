"""Masked tokens, and whether the second part of a pair follows the first."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from padless.batching.micro_batch import MicroBatch
from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.models.encoders import first_position, pair_head
from padless.models.layers import layer_stack
from padless.models.packed import PackedModel, Sums, token_inputs
from padless.planning.host_batch import PAIR_LOSS, HostBatch
from padless.planning.sequences import places_in_runs


class MaskedNetwork(PackedModel):
    task, reads_ahead = "masked", True

    def __init__(self, model: Any, *others: Any) -> None:
        super().__init__(model, *others)
        # In the last of BERT's layers, all that follows attention is needed for the targets alone.
        for layer in layer_stack(model)[-1:]:
            attention = getattr(layer, "attention", None) if hasattr(layer, "feed_forward_chunk") else None
            if attention is not None and _keep_wanted not in attention._forward_hooks.values():
                attention.register_forward_hook(_keep_wanted, with_kwargs=True)

    def sample(self, lengths: Integers, draws: np.random.Generator) -> HostBatch:
        config, places = self.model.config.get_text_config(), places_in_runs(lengths)
        # RoBERTa gives its padding token no position, and no sequence holds one.
        ids, labels = draws.choice(np.setdiff1d(range(config.vocab_size), config.pad_token_id or 0), (2, len(places)))
        types, pairs = (places > lengths.repeat(lengths) // 2).astype(np.int64), np.arange(len(lengths)) % 2
        labels[places % 2 == 0] = NO_LABEL
        if getattr(config, "mask_token_id", None) is not None:  # ESM scales a sequence by its share of these.
            ids[places % 8 == 1] = config.mask_token_id
        return HostBatch(lengths, ids, labels, types, pairs if pair_head(self.model) else None)

    def alone(self, sequence: HostBatch) -> Tensor:
        ids, types = (torch.from_numpy(x)[None].to(self.model.device) for x in (sequence.ids, sequence.types))
        loss = self._stock_loss(sequence, **self._typed(types))
        if sequence.pairs is None:
            return loss
        logits = pair_head(self.model)(self.model.base_model(input_ids=ids, **self._typed(types))[0])
        return loss + F.cross_entropy(logits.float(), ids.new_tensor(sequence.pairs))

    def _scored(self, batch: MicroBatch) -> tuple[Tensor, Sums]:
        inputs, states = token_inputs(batch, first_position(self.model)), []
        if batch.token_type_ids is not None:
            inputs |= self._typed(batch.token_type_ids.view_as(inputs["input_ids"]))

        targets = len(batch.target_places)
        wanted = batch.target_places
        if len(batch.pair_places):
            wanted = torch.cat([wanted, batch.pair_places])
        if "boundaries" in inputs and 0 < len(wanted) < batch.input_ids.numel() and not batch.every_token:
            inputs["boundaries"].wanted = wanted

        def narrow(_body: Any, _arguments: Any, output: Any) -> None:
            """All that follows the body sees the targets alone."""
            hidden = output.last_hidden_state.flatten(0, 1)
            states.append(hidden.index_select(0, wanted) if len(hidden) == batch.input_ids.numel() else hidden)
            output.last_hidden_state = states[0][None, :targets]

        with self.model.base_model.register_forward_hook(narrow):
            scored, _ = self._outputs(inputs)
        if PAIR_LOSS not in batch.counts:
            return scored, {}
        logits = pair_head(self.model)(states[0][targets:, None]).float()
        labels = batch.pair_labels.to(logits.device)  # A filler has none, and leaves the empty tensor on the host.
        return scored, {
            PAIR_LOSS: F.cross_entropy(logits, labels, reduction="sum"),
            "next_sentence_accuracy": (logits.argmax(1) == labels).sum(dtype=torch.float32),
        }

    def _typed(self, types: Tensor) -> dict[str, Tensor]:
        """RoBERTa, DistilBERT and ModernBERT tell the parts of a pair by the separator alone."""
        return {"token_type_ids": types} if getattr(self.model.config, "type_vocab_size", 0) > 1 else {}


def _keep_wanted(_attention: Any, _arguments: Any, keywords: dict[str, Any], output: Any) -> Any:
    wanted = getattr(keywords.get("boundaries"), "wanted", None)
    if wanted is None:
        return None
    if isinstance(output, Tensor):
        return output.index_select(1, wanted)
    return output[0].index_select(1, wanted), *output[1:]
