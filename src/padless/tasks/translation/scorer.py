"""Held-out pairs, translated and scored."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import chain

from transformers import PreTrainedModel

from padless.batching.step import AllGather
from padless.files.inputs import SCORING, expand
from padless.tasks.task import HeldOutSet, Scores
from padless.tasks.translation.encoder import pairs_in
from padless.tasks.translation.scores import command_score, corpus_scores
from padless.tasks.translation.translator import Translator


@dataclass(frozen=True)
class _Pairs:
    sources: list[list[int]]
    references: list[str]


class TranslationScorer:
    """Files are translated whole, and scored against their own text. Of a store, only the ids are there."""

    def __init__(self, translator: Translator, sets: Mapping[str, HeldOutSet], command: str | None) -> None:
        self._translator = translator
        self._sets = {name: self._read(held_out) for name, held_out in sets.items()}
        self._command = command

    def generate(self, model: PreTrainedModel | None, share: slice, all_gather: AllGather) -> dict[str, list[str]]:
        texts = {}
        for name, pairs in self._sets.items():
            translations = self._translator(model, pairs.sources, share, all_gather)
            texts[name] = [translation.text for translation in translations]
        return texts

    def score(
        self, texts: dict[str, list[str]], metrics: Collection[str], save: Callable[[bytes], None]
    ) -> tuple[Scores, dict[str, Scores]]:
        all_texts = list(chain.from_iterable(texts.values()))
        all_references = [line for pairs in self._sets.values() for line in pairs.references]
        content = "".join(text + "\n" for text in all_texts).encode()
        save(content)
        by_set = {name: corpus_scores(metrics, texts[name], pairs.references) for name, pairs in self._sets.items()}
        pooled = corpus_scores(metrics, all_texts, all_references)
        if self._command:
            pooled["command"] = command_score(self._command, content)
        return pooled, by_set

    def _read(self, held_out: HeldOutSet) -> _Pairs:
        translator = self._translator
        options = held_out.files
        if options:
            pairs = list(pairs_in(expand(options.paths, targets=options.target, use=SCORING), options))
            sources = translator.encoded([pair.source for pair in pairs])
            return _Pairs(sources, [translator.plain(pair.target) for pair in pairs])
        store = held_out.data.store
        stored = _Pairs([], [])
        for block in range(store.blocks):
            for example in held_out.data.selection.block(block).sequences.examples.tolist():
                ids, is_target = store.example(example)
                stored.sources.append(translator.unframed(ids[~is_target].tolist()))
                stored.references.append(translator.decoded(ids[is_target].tolist(), "\ufffd"))
        return stored
