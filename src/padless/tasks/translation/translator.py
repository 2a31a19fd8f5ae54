"""Translations through transformers' own `generate`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import torch

from padless.config.options import DataOptions, SearchOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.tasks.translation.encoder import PairEncoder
from padless.tasks.translation.search import length_limit, start_of_generation
from padless.tasks.translation.sides import joined, pair_rules, settings_in

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Translation:
    text: str
    is_cut: bool = False  # It reached the length limit before its end.
    parts: int = 1  # Into which its source was split.


_Translated = dict[int, Translation]  # By the index of a source's part.


class Translator:
    """Encodes sources as training does, batches them, and decodes what a model writes."""

    def __init__(self, tokenizer: Tokenizer, search: SearchOptions, max_length: int, positions: int | None) -> None:
        self._hf_tokenizer = tokenizer.hf_tokenizer
        self._search = search
        self._max_length = max_length
        self._positions = positions
        self._encoder = PairEncoder(pair_rules(tokenizer), DataOptions())
        self._source = self._encoder.source
        self._target = self._encoder.target
        self._unwritten_ids = {*self._target.controls.values(), *self._target.framed([])} - {self._target.unknown}
        self._room = max(1, max_length - len(self._source.framed([])))  # For a text's own tokens.
        self.plain: Callable[[str], str] = joined if settings_in(tokenizer.files).get("pretokenized") else str

    def encoded(self, lines: Sequence[str]) -> list[list[int]]:
        """Return the ids of each line, without the tokens that frame a source."""
        return self._encoder.ids([line.strip() for line in lines], self._source)

    def unframed(self, source: list[int]) -> list[int]:
        """Return a stored source's ids, without the tokens that frame it."""
        return source[len(self._source.before) : -len(self._source.after)]

    def decoded(self, ids: list[int], unknown: str | None = None) -> str:
        """Return a target's text, on one line. The unknown token stays, or is written as `unknown`."""
        ids = [token_id for token_id in ids if token_id not in self._unwritten_ids]
        text = self._hf_tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if unknown and self._hf_tokenizer.unk_token:
            text = text.replace(self._hf_tokenizer.unk_token, unknown)
        return " ".join(self.plain(text).splitlines()).strip()

    def __call__(
        self,
        model: "PreTrainedModel",
        sources: list[list[int]],
        share: slice = slice(None),
        all_gather: Callable[[_Translated], list[_Translated]] = lambda translated: [translated],
    ) -> list[Translation]:
        """Return a translation of each source. An overlong one goes in equal parts.

        Each rank translates its `share` of the batches, and learns the others' through `all_gather`.
        """
        parts: list[list[int]] = []
        source_of_part: list[int] = []
        for index, ids in enumerate(sources):
            if not ids:
                continue
            for part in np.array_split(ids, math.ceil(len(ids) / self._room)):
                parts.append(self._source.framed(part.tolist()))
                source_of_part.append(index)

        local: _Translated = {}
        for batch in self._batches(parts)[share]:
            translations = self._generate(model, [parts[index] for index in batch])
            local.update(zip(batch, translations, strict=True))
        translated: _Translated = {}
        for of_one_rank in all_gather(local):
            translated.update(of_one_rank)

        by_source: list[list[Translation]] = [[] for _ in sources]
        for part_index, source_index in enumerate(source_of_part):
            by_source[source_index].append(translated[part_index])
        return [_join_parts(translations) for translations in by_source]

    def _batches(self, sources: list[list[int]]) -> list[list[int]]:
        """Return batches of indices, longest first. A batch has one length limit, as `generate` takes only one."""
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        size = self._search.batch_lines
        batches = []
        for _, group in groupby(order, key=lambda index: self._limit(sources[index])):
            alike = list(group)
            batches += [alike[first : first + size] for first in range(0, len(alike), size)]
        return batches

    def _limit(self, source: list[int]) -> int:
        return length_limit(self._search, len(source), self._max_length, self._positions)

    @torch.no_grad()
    def _generate(self, model: "PreTrainedModel", sources: list[list[int]]) -> list[Translation]:
        """Return the translations of one batch, whose first source is the longest."""
        search = self._search
        width = len(sources[0])
        limit = self._limit(sources[0])
        input_ids = torch.tensor([row + [self._hf_tokenizer.pad_token_id] * (width - len(row)) for row in sources])
        lengths = torch.tensor([len(row) for row in sources])
        attention_mask = (torch.arange(width) < lengths[:, None]).long()
        settings = {
            "max_length": limit,
            "max_new_tokens": None,
            "num_beams": search.beam_size,
            "do_sample": False,
            "length_penalty": search.length_penalty if search.beam_size > 1 else 1.0,
            "use_cache": True,
            **start_of_generation(model.config, self._hf_tokenizer, self._target),
        }
        output = model.generate(input_ids.to(model.device), attention_mask=attention_mask.to(model.device), **settings)

        translations = []
        for row in output.tolist():
            # An end token in the last position may have been forced.
            has_ended = self._hf_tokenizer.eos_token_id in row[1 : limit - 1]
            translations.append(Translation(self.decoded(row[1:]), is_cut=not has_ended))
        return translations


def _join_parts(parts: list[Translation]) -> Translation:
    text = " ".join(part.text for part in parts if part.text)
    return Translation(text, is_cut=any(part.is_cut for part in parts), parts=len(parts))
