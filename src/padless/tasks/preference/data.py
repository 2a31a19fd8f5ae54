"""Preference data for a causal model. One store serves every loss."""

from dataclasses import dataclass

from padless.config.options import PreferenceOptions
from padless.config.task_settings import from_config
from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.planning.splitter import SplitSettings, Splitter
from padless.tasks.preference.pairs import PairData, PairSplitter
from padless.tasks.preference.splitters import KtoSplitter, OrpoSplitter

_SPLITTERS: dict[str, type[Splitter]] = {"orpo": OrpoSplitter, "kto": KtoSplitter}


@dataclass(frozen=True)
class PreferenceData(PairData):
    is_causal = True

    preference: PreferenceOptions = from_config(PreferenceOptions())

    def rules(self, tokenizer: Tokenizer, document_end: str | None = None) -> Rules:
        """Return those of fine-tuning, also where a causal model has BERT's tokenizer."""
        return tokenizer.rules(document_end)

    def splitter(self, settings: SplitSettings) -> Splitter:
        return _SPLITTERS.get(self.preference.loss, PairSplitter)(settings)


DATA_SPEC = PreferenceData()
