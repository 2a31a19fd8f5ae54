"""Sentence pairs, and the vocabulary that a new model learns from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from padless.config.defaults import PlanDefaults
from padless.config.options import DataOptions
from padless.data.encoding.pipeline import writes_languages
from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.data.store.manifest import Ledger, Manifest
from padless.errors import UserError
from padless.files.inputs import Input, Use
from padless.planning.data_spec import DataSpec
from padless.planning.splitter import SplitSettings
from padless.tasks.translation.encoder import PairEncoder
from padless.tasks.translation.new_vocabulary import vocabulary_for
from padless.tasks.translation.sides import (
    PairRules,
    pair_rules,
    settings_in,
    with_languages,
    with_settings,
)
from padless.tasks.translation.splitter import PairSplitter


@dataclass(frozen=True)
class TranslationData(DataSpec):
    name = "translation"
    flags = (
        "--target",
        "--source-lang",
        "--target-lang",
        "--source-prefix",
        "--max-ratio",
        "--pretokenized",
        "--vocabs",
        "--vocab-size",
        "--separate-vocabs",
    )
    max_length = 256
    learns_vocabulary = True

    def rules(self, tokenizer: Tokenizer, document_end: str | None = None) -> PairRules:
        return pair_rules(tokenizer)

    def encoder(self, rules: Rules, options: DataOptions) -> PairEncoder:
        assert isinstance(rules, PairRules)
        return PairEncoder(rules, options)

    def splitter(self, settings: SplitSettings) -> PairSplitter:
        return PairSplitter(settings)

    def plan_defaults(self, ledgers: Sequence[Ledger]) -> PlanDefaults:
        return PlanDefaults(step_tokens=25_000, epochs=10)

    def find_tokenizer(
        self, name: str | None, sources: Sequence[DataOptions], cache: Path, use: Use, given: Sequence[Input] = ()
    ) -> str:
        return vocabulary_for(name, sources, cache, given, use)

    def set_up_tokenizer(self, tokenizer: Tokenizer, options: DataOptions) -> Tokenizer:
        name = tokenizer.name
        files = with_languages(name, tokenizer.hf_tokenizer, tokenizer.files, options.source_lang, options.target_lang)
        files = with_settings(files, source_prefix=options.source_prefix)
        if options.pretokenized and not settings_in(files).get("pretokenized"):
            raise UserError(
                f"{name}: splits text itself, and --pretokenized says that it is split. Give raw text, or a word "
                "vocabulary."
            )
        return replace(tokenizer, files=files)

    def tokenizer_options(self, tokenizer: Tokenizer) -> list[str]:
        names = [*super().tokenizer_options(tokenizer), "source_prefix"]
        if writes_languages(tokenizer.hf_tokenizer):
            names += ["source_lang", "target_lang"]
        return names

    def trained_max_length(self, tokenizer: Tokenizer) -> int | None:
        return settings_in(tokenizer.files).get("max_length")

    def describe_framing(self, manifest: Manifest, tokenizer: Tokenizer) -> list[tuple[str, str]]:
        end = tokenizer.hf_tokenizer.convert_ids_to_tokens(manifest.end_id)
        return [("Tokens", f"a vocabulary of {tokenizer.size:,}; each side ends with {end}")]


DATA_SPEC = TranslationData()
