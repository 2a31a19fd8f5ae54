"""Masked tokens, and whether the second part of a pair follows the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from padless.batching.micro_batch import MicroBatch
from padless.config.defaults import OptimizerDefaults
from padless.data.preparing import unused
from padless.data.store.manifest import Ledger
from padless.errors import UserError
from padless.models.encoders import pair_head
from padless.models.kinds import ENCODER
from padless.models.packed import PackedModel, Sums
from padless.tasks.language_modeling import LanguageModeling
from padless.tasks.masked.data import DATA_SPEC, DRAWING_FLAGS, MaskedData, draws_masks
from padless.tasks.masked.splitter import PAIR_LOSS
from padless.tasks.task import Scores


@dataclass(frozen=True)
class MaskedTask(LanguageModeling):
    name = "masked"
    model_kinds = (ENCODER,)
    optimizer_defaults = OptimizerDefaults(lr=5e-5, beta2=0.98, warmup_ratio=0.06, schedule="linear")
    pipeline_tag = "fill-mask"

    data: MaskedData

    def loss(self, model: PackedModel, batch: MicroBatch) -> Sums:
        if PAIR_LOSS not in batch.counts:
            return super().loss(model, batch)
        head = pair_head(model.model)
        if head is None:
            raise UserError(
                "The model has no next-sentence head. Load it with AutoModelForPreTraining, or give no pairs."
            )
        output = model.run(batch, hidden_indices=batch.sequence_targets.indices)
        assert output.hidden_states is not None
        logits = head(output.hidden_states[:, None]).float()
        labels = batch.sequence_targets.ids.to(logits.device)  # A filler has none, and leaves that tensor on the host.
        pair_sums = {
            PAIR_LOSS: F.cross_entropy(logits, labels, reduction="sum"),
            "next_sentence_accuracy": (logits.argmax(1) == labels).sum(dtype=torch.float32),
        }
        return self.token_sums(model, output, batch) | pair_sums

    def scores(self, sums: Mapping[str, float], counts: Mapping[str, int]) -> Scores:
        return super().scores(sums, counts) | {"pairs": counts.get(PAIR_LOSS, 0)}

    @property
    def trains_pair_head(self) -> bool:
        return self.data.masking.next_sentence

    def check_data(self, ledgers: Sequence[Ledger]) -> None:
        if not draws_masks(ledgers):
            unused.refuse(unused.among(self.data.masking, DRAWING_FLAGS, "every record comes with its own masks"))

    def describe(self, ledgers: Sequence[Ledger]) -> list[tuple[str, str]]:
        masking = self.data.masking
        parts = ["each record's own"]
        if draws_masks(ledgers):
            parts = [f"{masking.rate:.0%} of the tokens"]
            if masking.whole_word:
                parts.append("in whole words")
            if masking.max_predictions:
                parts.append(f"at most {masking.max_predictions} a sequence")
            parts.append("drawn anew in each epoch")
        pairs = "sentence pairs" if masking.next_sentence else "no sentence pairs (--next-sentence)"
        return [("Masks", f"{', '.join(parts)}; {pairs}")]


TASK = MaskedTask(DATA_SPEC)
