"""Translations through the stock `generate`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from padless.config.options import DataOptions, SearchOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.tasks.translation.encoder import PairEncoder
from padless.tasks.translation.search import length_limit, start_of_generation
from padless.tasks.translation.sides import joined, pair_rules, settings_in


@dataclass(frozen=True)
class Translation:
    text: str
    is_cut: bool = False  # It reached the length limit before its end.
    parts: int = 1  # Into which its source was split.


class Translator:
    def __init__(self, tokenizer: Tokenizer, search: SearchOptions, max_length: int, positions: int | None) -> None:
        self._hf_tokenizer = tokenizer.hf_tokenizer
        self._search = search
        self._max_length = max_length
        self._positions = positions
        self._encoder = PairEncoder(pair_rules(tokenizer), DataOptions())
        self._source, self._target = self._encoder.sides
        self._silent = {*self._target.controls.values(), *self._target.framed([])} - {self._target.unknown}
        self._room = max(1, max_length - len(self._source.framed([])))  # For a text's own tokens.
        self.plain: Callable[[str], str] = joined if settings_in(tokenizer.files).get("pretokenized") else str

    def encoded(self, lines: Sequence[str]) -> list[list[int]]:
        return self._encoder.ids([line.strip() for line in lines], self._source)

    def unframed(self, source: list[int]) -> list[int]:
        return source[len(self._source.before) : -len(self._source.after)]

    def decoded(self, ids: list[int], unknown: str | None = None) -> str:
        """On one line. The unknown token stays, or is written as `unknown`."""
        text = self._hf_tokenizer.decode([n for n in ids if n not in self._silent], clean_up_tokenization_spaces=False)
        text = text.replace(self._hf_tokenizer.unk_token, unknown) if unknown and self._hf_tokenizer.unk_token else text
        return " ".join(self.plain(text).splitlines()).strip()

    def __call__(
        self,
        model: Any,
        sources: list[list[int]],
        share: slice = slice(None),
        gather: Callable[[Any], list[Any]] = lambda ours: [ours],
    ) -> list[Translation]:
        """One for each source. An overlong one goes in equal parts. Each rank takes a `share` of the batches."""
        lines: list[int] = []
        parts: list[list[int]] = []
        for line, ids in enumerate(sources):
            for part in np.array_split(ids, math.ceil(len(ids) / self._room)) if ids else ():
                lines.append(line)
                parts.append(self._source.framed(part.tolist()))
        ours: dict[int, Translation] = {}
        for batch in self._batches(parts)[share]:
            ours |= zip(batch, self._generate(model, [parts[n] for n in batch]), strict=True)
        translated = {number: part for theirs in gather(ours) for number, part in theirs.items()}
        by_line: list[list[Translation]] = [[] for _ in sources]
        for number, line in enumerate(lines):
            by_line[line].append(translated[number])
        return [_whole(pieces) for pieces in by_line]

    def _batches(self, sources: list[list[int]]) -> list[list[int]]:
        """The sources' indices, longest first. A batch's share one length limit, which is all `generate` takes."""
        order = sorted(range(len(sources)), key=lambda n: -len(sources[n]))
        size = self._search.batch_lines
        batches = []
        for _, group in groupby(order, key=lambda n: self._limit(sources[n])):
            alike = list(group)
            batches += [alike[first : first + size] for first in range(0, len(alike), size)]
        return batches

    def _limit(self, source: list[int]) -> int:
        return length_limit(self._search, len(source), self._max_length, self._positions)

    @torch.no_grad()
    def _generate(self, model: Any, sources: list[list[int]]) -> list[Translation]:
        search = self._search
        width = len(sources[0])
        limit = self._limit(sources[0])
        ids = torch.tensor([row + [self._hf_tokenizer.pad_token_id] * (width - len(row)) for row in sources])
        mask = torch.arange(width) < torch.tensor([len(row) for row in sources])[:, None]
        settings: dict[str, Any] = {"max_length": limit, "max_new_tokens": None}
        settings |= {"num_beams": search.beam_size, "do_sample": False}
        settings |= {"length_penalty": search.length_penalty if search.beam_size > 1 else 1.0, "use_cache": True}
        settings |= start_of_generation(model.config, self._hf_tokenizer, self._target)
        written = model.generate(ids.to(model.device), attention_mask=mask.long().to(model.device), **settings)
        # An end token in the last place may have been forced.
        end = self._hf_tokenizer.eos_token_id
        return [Translation(self.decoded(row[1:]), is_cut=end not in row[1 : limit - 1]) for row in written.tolist()]


def _whole(parts: list[Translation]) -> Translation:
    text = " ".join(part.text for part in parts if part.text)
    return Translation(text, is_cut=any(part.is_cut for part in parts), parts=len(parts))
