"""Sentences that are split into words, with a tag for each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tokenizers

from padless.config.options import DataOptions
from padless.data.encoding.framing import Frame, FramedRules
from padless.data.encoding.labels import is_number
from padless.data.encoding.pipeline import PIPELINE, with_config
from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.data.store.store import Store
from padless.errors import UserError
from padless.planning.labels import LabelledData, LabelSet, Occurrence
from padless.planning.splitter import SplitSettings
from padless.tasks.token_classification.encoder import SentenceEncoder
from padless.tasks.token_classification.entities import marks_entities
from padless.tasks.token_classification.splitter import SentenceSplitter


@dataclass(frozen=True)
class SentenceData(LabelledData):
    name = "token-classification"
    flags = ("--label-field",)
    noun = "tag"

    def set_up_tokenizer(self, tokenizer: Tokenizer, options: DataOptions) -> Tokenizer:
        """Let RoBERTa's and GPT-2's put a space before a text, and save them so: words that are given apart need it."""
        backend = getattr(tokenizer.hf_tokenizer, "backend_tokenizer", None)
        step = backend and backend.pre_tokenizer
        if backend is None or not isinstance(step, tokenizers.pre_tokenizers.ByteLevel) or step.add_prefix_space:
            return tokenizer
        step.add_prefix_space = True
        files = with_config(tokenizer.files, add_prefix_space=True)
        if PIPELINE in files:
            saved = tokenizers.Tokenizer.from_buffer(files[PIPELINE])
            saved.pre_tokenizer = step
            files = files | {PIPELINE: saved.to_str().encode()}
        return replace(tokenizer, files=files)

    def encoder(self, rules: Rules, options: DataOptions) -> SentenceEncoder:
        assert isinstance(rules, FramedRules)
        return SentenceEncoder(rules, options)

    def labelled_splitter(self, settings: SplitSettings, labels: LabelSet) -> SentenceSplitter:
        assert settings.vocabulary
        return SentenceSplitter(settings, Frame(**settings.vocabulary), labels)

    def find_labels(self, found: Sequence[Occurrence], stores: Sequence[Store]) -> LabelSet:
        labels = self.class_set(found, stores, LabelSet(()))
        if all(len(occurrence.labels) == 1 for occurrence in found):
            raise UserError(
                f"{found[0].place}: this record and all others have one word, as if each row of a table were a "
                "sentence. Save a table with a word in each row as TSV, with a blank line after each sentence or a "
                "column sentence_id."
            )
        return labels

    def classes_in(self, occurrence: Occurrence, labels: LabelSet) -> Sequence[str]:
        return occurrence.labels

    def describe(self) -> list[tuple[str, str]]:
        labels = self.labels
        assert labels
        rows = [("Tags", f"one of {len(labels.names):,} for each word: {labels.listed()}")]
        if marks_entities(labels.names):
            rows.append(("", "B- and I- tags mark entities, which are scored whole"))
        elif all(map(is_number, labels.names)):
            rows.append(("", "numbers do not tell where an entity begins; for entity_f1, write names such as B-PER"))
        return rows


DATA_SPEC = SentenceData()
