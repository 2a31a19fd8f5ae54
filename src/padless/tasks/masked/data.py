"""Texts for masked training, and records that come with their masks."""

from collections.abc import Sequence
from dataclasses import dataclass

from padless.config.defaults import PlanDefaults
from padless.config.options import DataOptions, MaskingOptions
from padless.config.task_settings import from_config
from padless.data.encoding.ready import OWN_MASKS
from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.data.store.manifest import Ledger, Manifest
from padless.planning.data_spec import DataSpec
from padless.planning.splitter import SplitSettings
from padless.tasks.masked.encoder import MaskedEncoder
from padless.tasks.masked.rules import MaskedRules, MaskTokens, masked_rules
from padless.tasks.masked.splitter import MaskedSplitter

DRAWING_FLAGS = ("--mask-rate", "--max-predictions", "--whole-word")


@dataclass(frozen=True)
class MaskedData(DataSpec):
    name = "masked"
    flags = (*DRAWING_FLAGS, "--next-sentence", "--sentences", "--segmenter", "--document-end")
    max_length = 512
    text_unit = "paragraph"  # As BERT's corpora are written.

    masking: MaskingOptions = from_config(MaskingOptions())

    def rules(self, tokenizer: Tokenizer, document_end: str | None = None) -> MaskedRules:
        return masked_rules(tokenizer, document_end)

    def encoder(self, rules: Rules, options: DataOptions) -> MaskedEncoder:
        return MaskedEncoder(rules, options)

    def splitter(self, settings: SplitSettings) -> MaskedSplitter:
        assert settings.vocabulary
        return MaskedSplitter(settings, MaskTokens.from_json(settings.vocabulary), self.masking)

    def plan_defaults(self, ledgers: Sequence[Ledger]) -> PlanDefaults:
        return PlanDefaults(step_tokens=256 * 2**10, epochs=3)

    def describe_framing(self, manifest: Manifest, tokenizer: Tokenizer) -> list[tuple[str, str]]:
        if not draws_masks([manifest.ledger]):
            return []
        start, end = tokenizer.hf_tokenizer.convert_ids_to_tokens([manifest.start_id, manifest.end_id])
        return [("Sequences", f"begin with {start} and end with {end}; any target may be drawn for a mask")]


def draws_masks(ledgers: Sequence[Ledger]) -> bool:
    """Return whether any record lacks masks of its own."""
    return any(ledger.notes.get(OWN_MASKS, 0) < ledger.records_kept for ledger in ledgers)


DATA_SPEC = MaskedData()
