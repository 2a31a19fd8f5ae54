"""A target from its source."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless.batching.micro_batch import MicroBatch
from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.models.adapters import hf_lm_head
from padless.models.packed import PackedModel, Sums, token_inputs
from padless.models.patches import flat_seq2seq as flat
from padless.nn.attention.hook import Unsupported
from padless.nn.head import LogitRule
from padless.planning.host_batch import HostBatch


class TranslationNetwork(PackedModel):
    """Marian and Pegasus run flat, and any other model padded."""

    task, reads_ahead, attention = "translation", True, None

    def __init__(self, model: Any, rule: LogitRule | None, *others: Any) -> None:
        if flat.is_flat(model):
            flat.flatten(model)
            # The decoder starts from the padding's embedding. CTranslate2 takes that for zero, so it must not move.
            rule = rule and replace(rule, held_row=model.config.pad_token_id)
        super().__init__(model, rule, *others)

    def sample(self, lengths: Integers, draws: np.random.Generator) -> HostBatch:
        """`lengths` are those of both sides together."""
        halves = np.maximum(lengths // 2, 1)
        size = min(len(self.model.get_input_embeddings().weight), len(hf_lm_head(self.model).weight))
        known = np.setdiff1d(range(size), getattr(self.model.config, "pad_token_id", None) or 0)
        sources = np.maximum(lengths - halves - np.arange(len(lengths)) % 2, 1)
        source, labels = draws.choice(known, sources.sum()), draws.choice(known, halves.sum())
        return HostBatch(
            halves, np.roll(labels, 1), labels, source=HostBatch(sources, source, np.full_like(source, NO_LABEL))
        )

    def alone(self, sequence: HostBatch) -> Tensor:
        assert sequence.source
        ids, labels = (torch.from_numpy(x)[None].to(self.model.device) for x in (sequence.source.ids, sequence.labels))
        with ExitStack() as hooks:
            if self.rule and (row := self.rule.held_row) is not None:
                hooks.enter_context(self.model.get_output_embeddings().register_forward_hook(_holding(row)))
            logits = self.model(input_ids=ids, labels=labels, use_cache=False).logits[0]
        return torch.nn.functional.cross_entropy(logits.float(), labels[0], reduction="sum")

    def _scored(self, batch: MicroBatch) -> tuple[Tensor, Sums]:
        source = batch.source or batch  # A filler has one side.
        if not batch.padded and not (flat.is_flat(self.model) and self.rule):
            raise Unsupported("it makes its own positions")
        if not batch.padded:
            return flat.states(self.model, source, batch).index_select(0, batch.target_places), {}
        ids, labels = (x.view(len(batch.lengths), -1) for x in (batch.input_ids, batch.labels))
        if batch.source and hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            ids = self.model.prepare_decoder_input_ids_from_labels(labels=labels)  # mBART starts from the last.
        elif batch.source:
            ids = ids.index_fill(1, ids.new_zeros(1), self.model.config.decoder_start_token_id)
        inputs = token_inputs(source) | {"decoder_input_ids": ids, "use_cache": False}
        rows, _ = self._outputs(inputs)
        return rows.index_select(0, batch.target_places), {}


def _holding(row: int) -> Any:
    def hook(head: Any, given: tuple[Tensor], logits: Tensor) -> Tensor:
        held = given[0] @ head.weight[row, :, None].detach()
        return torch.cat([logits[..., :row], held, logits[..., row + 1 :]], -1)

    return hook
