"""Held-out data to its scores: losses and, in translation, those of the translations."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from padless.batching.prefetcher import Prefetcher
from padless.batching.step import Step
from padless.config import defaults
from padless.config.options import DataOptions, SearchOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.contents import pairs_in
from padless.files.inputs import SCORING, expand
from padless.models.layers import positions_of
from padless.models.packed import autocast
from padless.planning.account import Data
from padless.planning.plan import Plan
from padless.tasks.translation.scores import command_score, corpus_scores
from padless.tasks.translation.translator import Translator
from padless.training.model_setup import Built
from padless.training.scores import Score, pooled, score
from padless.training.unsharded import current_weights, unsharded_model

HELD_OUT = "held-out"


@dataclass(frozen=True)
class Scorer:
    built: Built
    sets: dict[str, Data]
    device: torch.device
    before_pass: Callable[[], None] = lambda: None

    def losses(self) -> Score:
        scores = {name: self._loss(data) for name, data in self.sets.items()}
        return scores[HELD_OUT] if scores.keys() == {HELD_OUT} else pooled(scores)

    def _loss(self, data: Data) -> Score:
        plan, ranks = Plan(data.selection, defaults.DOCUMENT_STEP_TOKENS, seed=0), self.built.parallel.ranks
        place, objective = (self.built.layout, self.device, ranks.rank, ranks.size), data.selection.objective
        steps = (
            Step(data.store, objective, plan.step(n), *place, gather=ranks.all_gather_object)
            for n in range(plan.epoch_steps)
        )
        return score(self.built.parallel.network, Prefetcher(steps, self.before_pass), ranks.all_reduce)


@dataclass(frozen=True)
class TextScorer:
    """Files are translated whole and scored against their own text. Of a store, only the ids are there."""

    scorer: Scorer
    tokenizer: Tokenizer
    search: SearchOptions
    max_length: int
    files: dict[str, DataOptions] = field(default_factory=dict)  # Of the sets that have them.
    language: str | None = None

    def __call__(self, metrics: tuple[str, ...], command: str | None, save: Callable[[bytes], None]) -> Score:
        found, built = self.scorer.losses(), self.scorer.built
        ranks, texts = (
            built.parallel.ranks,
            {name: self._translated(sources) for name, (sources, _) in self._sets.items()},
        )
        references = {name: lines for name, (_, lines) in self._sets.items()}

        def scores() -> Score:
            every = [list(chain(*sets.values())) for sets in (texts, references)]
            save(content := "".join(text + "\n" for text in every[0]).encode())
            sets = {
                name: replace(one, **corpus_scores(metrics, texts[name], references[name]))
                for name, one in found.sets.items()
            }
            own = command_score(command, content) if command else None
            return replace(found, sets=sets, command=own, **corpus_scores(metrics, every[0], every[1]))

        return ranks.run_on_rank_zero(scores)

    def _translated(self, sources: list[list[int]]) -> list[str]:
        """Copies of the model share the work. A sharded one is put together on rank 0."""
        built, device = self.scorer.built, self.scorer.device
        ranks, model = built.parallel.ranks, built.model
        share, was_training = slice(ranks.rank, None, ranks.size), model.training
        if built.parallel.shards > 1:
            weights, share = current_weights(built, but_frozen=False), slice(0 if ranks.rank else None)
            model = None if ranks.rank else unsharded_model(built, weights)
        try:
            with autocast(device, built.network.precision), torch.compiler.set_stance("force_eager"):
                translations = self._translator(
                    model and model.to(device).eval(), sources, share, ranks.all_gather_object
                )
        finally:
            built.model.train(was_training)
        return [translation.text for translation in translations]

    @cached_property
    def _translator(self) -> Translator:
        return Translator(self.tokenizer, self.search, self.max_length, positions_of(self.scorer.built.model))

    @cached_property
    def _sets(self) -> dict[str, tuple[list[list[int]], list[str]]]:
        return {name: self._read(data, self.files.get(name)) for name, data in self.scorer.sets.items()}

    def _read(self, data: Data, options: DataOptions | None) -> tuple[list[list[int]], list[str]]:
        translator = self._translator
        if options:
            pairs = list(pairs_in(expand(options.paths, targets=options.target, use=SCORING), options))
            return translator.encoded([pair.source for pair in pairs]), [
                translator.plain(pair.target) for pair in pairs
            ]
        chosen: list[Any] = [
            data.store.example(int(number))
            for block in range(data.store.blocks)
            for number in data.selection.block(block).sequences.examples
        ]
        sources = [translator.unframed(ids[~trained].tolist()) for ids, trained in chosen]
        return sources, [translator.decoded(ids[trained].tolist(), "\ufffd") for ids, trained in chosen]
