"""A target sentence from its source."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from padless.config.defaults import OptimizerDefaults
from padless.config.options import HeldOutOptions, SearchOptions
from padless.config.task_settings import from_config
from padless.config.tree import Section
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.served import TrainedOn
from padless.models.kinds import ENCODER_DECODER
from padless.models.layers import decoder_start, positions_of
from padless.models.source import ModelSource
from padless.tasks.language_modeling import LanguageModeling
from padless.tasks.task import HeldOutSet
from padless.tasks.translation.data import DATA_SPEC
from padless.tasks.translation.scorer import TranslationScorer
from padless.tasks.translation.search import saved_search, start_of_generation, with_search
from padless.tasks.translation.sides import pair_rules, settings_in, with_settings
from padless.tasks.translation.translator import Translator


@dataclass(frozen=True)
class TranslationTask(LanguageModeling):
    name = "translation"
    flags = (
        *LanguageModeling.flags,
        "--beam-size",
        "--length-penalty",
        "--length-factor",
        "--batch-lines",
        "--score-command",
    )
    model_kinds = (ENCODER_DECODER,)
    optimizer_defaults = OptimizerDefaults(
        lr=5e-5, beta2=0.98, warmup_ratio=0.1, max_warmup_steps=4000, schedule="inverse-sqrt"
    )
    pipeline_tag = "translation"
    generation_metrics = ("bleu", "chrf", "command")
    metric_names = (*LanguageModeling.metric_names, *generation_metrics)
    default_metrics = ("loss", "bleu", "chrf")

    search: SearchOptions | None = from_config(None)  # None for a command that has no such flags.
    eval: HeldOutOptions = from_config(HeldOutOptions())

    def generation_scorer(
        self, tokenizer: Tokenizer, sets: Mapping[str, HeldOutSet], max_length: int, positions: int | None
    ) -> TranslationScorer:
        translator = Translator(tokenizer, self.search or SearchOptions(), max_length, positions)
        return TranslationScorer(translator, sets, self.eval.command)

    def options_from_model(self, source: ModelSource, given: Collection[str]) -> dict[str, Section]:
        return {"search": saved_search(source, self.search or SearchOptions(), given)}

    def tokenizer_to_save(self, tokenizer: Tokenizer, trained_on: TrainedOn) -> Tokenizer:
        return replace(tokenizer, files=with_settings(tokenizer.files, max_length=trained_on.max_length))

    def generation_config(
        self, source: ModelSource, model: PreTrainedModel, tokenizer: Tokenizer, stop_ids: list[int]
    ) -> dict[str, Any]:
        target = pair_rules(tokenizer).target
        settings = {"decoder_start_token_id": decoder_start(model, target.after)}
        settings |= super().generation_config(source, model, tokenizer, stop_ids)
        if self.search:
            settings = with_search(
                settings, self.search, settings_in(tokenizer.files)["max_length"], positions_of(model)
            )
        return settings | start_of_generation(source.config, tokenizer.hf_tokenizer, target)


TASK = TranslationTask(DATA_SPEC)
