"""Translations through the stock `generate`, and their scores."""

import math
import re
import shlex
import subprocess
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from padless.config.options import DataOptions, SearchOptions
from padless.encoding.pairs import PairEncoder
from padless.encoding.sides import joined, settings_in
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError, cause
from padless.models.export import start_of_generation

SPARE_TOKENS = 5  # Beside --length-factor, which would cut the translation of a single word short.


class ScoringFailed(UserError):
    """The weights are sound, so a run saves them before it stops."""


class Translator:
    def __init__(self, tokenizer: Tokenizer, search: SearchOptions, max_length: int, positions: int | None) -> None:
        self._stock, self._search, self._positions = tokenizer.stock, search, positions
        self._encoder = PairEncoder(tokenizer.rules(), DataOptions())
        self._source, self._target = self._encoder.sides
        self._silent = {*self._stock.all_special_ids, *self._target.framed([])} - {self._target.unknown}
        self.room = max(1, max_length - len(self._source.framed([])))  # For a text's own tokens.
        self.plain: Callable[[str], str] = joined if settings_in(tokenizer.files).get("pretokenized") else str

    def encoded(self, lines: Sequence[str]) -> list[list[int]]:
        return self._encoder.ids([line.strip() for line in lines], self._source)

    def unframed(self, source: list[int]) -> list[int]:
        return source[len(self._source.before) : -len(self._source.after)]

    def decoded(self, ids: list[int], unknown: str | None = None) -> str:
        """On one line. The unknown token stays, or is written as `unknown`."""
        text = self._stock.decode([n for n in ids if n not in self._silent], clean_up_tokenization_spaces=False)
        text = text.replace(self._stock.unk_token, unknown) if unknown and self._stock.unk_token else text
        return " ".join(self.plain(text).splitlines()).strip()

    def __call__(
        self,
        model: Any,
        sources: list[list[int]],
        share: slice = slice(None),
        gather: Callable[[Any], list[Any]] = lambda ours: [ours],
    ) -> list[str]:
        """A text for each source. An overlong one goes in equal parts. Each rank takes a `share` of the batches."""
        parts = [
            (line, self._source.framed(part.tolist()))
            for line, ids in enumerate(sources)
            for part in (np.array_split(ids, -(-len(ids) // self.room)) if ids else ())
        ]
        order, size = sorted(range(len(parts)), key=lambda n: -len(parts[n][1])), self._search.batch_lines
        ours: dict[int, str] = {}
        for batch in [order[first : first + size] for first in range(0, len(order), size)][share]:
            ours |= zip(batch, self._generate(model, [parts[n][1] for n in batch]), strict=True)
        texts = [list[str]() for _ in sources]
        for number, text in sorted(item for theirs in gather(ours) for item in theirs.items()):
            texts[parts[number][0]].append(text)
        return [" ".join(filter(None, text)) for text in texts]

    @torch.no_grad()
    def _generate(self, model: Any, sources: list[list[int]]) -> list[str]:
        search, width = self._search, len(sources[0])
        ids = torch.tensor([row + [self._stock.pad_token_id] * (width - len(row)) for row in sources])
        mask = torch.arange(width) < torch.tensor([len(row) for row in sources])[:, None]
        longest = min(math.ceil(search.length_factor * width) + SPARE_TOKENS, self._positions or math.inf)
        settings = {"num_beams": search.beam_size, "do_sample": False, "max_length": longest, "max_new_tokens": None}
        settings |= {"length_penalty": search.length_penalty if search.beam_size > 1 else 1.0, "use_cache": True}
        settings |= start_of_generation(model.config, self._stock, self._target)
        written = model.generate(ids.to(model.device), attention_mask=mask.long().to(model.device), **settings)
        return [self.decoded(row[1:]) for row in written.tolist()]


def corpus_scores(
    names: Sequence[str], texts: list[str], references: list[str], language: str | None
) -> dict[str, Any]:
    """sacreBLEU's, with their signatures."""
    import sacrebleu

    is_chinese = (language or "").startswith("zh")
    metrics = {"bleu": sacrebleu.BLEU(force=True, tokenize="zh" if is_chinese else None), "chrf": sacrebleu.CHRF()}
    scores = {name: metrics[name].corpus_score(texts, [references]).score for name in names if name in metrics}
    return scores | {"signatures": {name: str(metrics[name].get_signature()) for name in scores}}


def command_score(command: str, translations: bytes) -> float:
    """No shell plays a part. The command gets a file's path as its last argument, and prints a number last."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "translations.txt")).write_bytes(translations)
        try:
            done = subprocess.run(
                [*shlex.split(command), file],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except (OSError, ValueError) as error:
            fault = f"could not be started ({cause(error)})"
        else:
            last = done.stdout.strip().rpartition("\n")[2].strip()
            if not done.returncode and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", last):
                return float(last)
            fault = f"printed no number alone on its last line ({textwrap.shorten(last, 80)!r})"
            if done.returncode:
                fault = f"ended with status {done.returncode} ({textwrap.shorten(done.stderr[-300:], 300)!r})"
    raise ScoringFailed(f"--score-command {command}: {fault}. Mend it; the same command then goes on from here.")
