"""What is drawn once for each record: its template, whether it is held out, and its demonstrations."""

import hashlib
import json
import random
import re
import runpy
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from padless.config.options import DataOptions
from padless.data.encoding.fields import shown
from padless.data.encoding.messages import Message
from padless.data.encoding.shapes import Chat, value_at
from padless.data.readers.record import EVERY_FIELD, tidy
from padless.errors import RecordError, UserError, cause

FEWER = "records with fewer demonstrations than drawn, for lack of other records near them"
NO_ROOM = "records with fewer demonstrations than drawn, so that the query fits"
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_PARTS = {"prompt": "prompt", "answer": "completion", "system": "system", "text": "text"}


class Draws:
    """A hash of the seed, a record and its line: no other record, file or process plays a part."""

    def __init__(self, seed: int, place: Any, fields: dict[str, Any]) -> None:
        content = {name: value for name, value in fields.items() if value is not None}
        self._key = hashlib.blake2b(json.dumps([seed, place, content], default=str).encode()).digest()

    def uniform(self, purpose: str, number: int = 0) -> float:
        found = hashlib.blake2b(f"{purpose} {number}".encode(), key=self._key, digest_size=6)
        return int.from_bytes(found.digest()) / 2**48


class Rewriter:
    """A record's own fields to those of a known shape, by a template or by the user's function."""

    def __init__(self, options: DataOptions) -> None:
        self._templates = [_template(text) for text in options.templates or ()]
        self._transform = options.transform
        paths = (path for parts in self._templates for text in parts.values() for path in _FIELD.findall(text) if path)
        self.known: Collection[str] = {tidy(name) for path in paths for name in (path, path.partition(".")[0])}
        if self._transform:
            self.known = EVERY_FIELD
            self._code = Path(self._transform).expanduser().read_bytes()
            _function(self._transform, self._code)

    def __call__(self, fields: dict[str, Any], draws: Draws) -> dict[str, Any]:
        if self._transform:
            return self._transformed(self._transform, fields, draws)
        number = int(draws.uniform("template") * len(self._templates))

        def value(found: re.Match[str]) -> str:
            if found[1] is None:
                return found[0][0]
            try:
                item = value_at(found[1], fields)
            except RecordError as error:
                raise RecordError(f"template {number + 1} does not fit this record, which {error}") from None
            if item is None or isinstance(item, str):
                return item or ""
            return json.dumps(item, ensure_ascii=False, default=str)

        return {_PARTS[part]: _FIELD.sub(value, text) for part, text in self._templates[number].items()}

    def _transformed(self, file: str, fields: dict[str, Any], draws: Draws) -> dict[str, Any]:
        try:
            found = _function(file, self._code)(fields, 1, random.Random(int(draws.uniform("transform") * 2**48)))
        except Exception as error:  # The user's code.
            raise RecordError(
                f"{file} raises {type(error).__name__} on this record ({cause(error)}). Mend it"
            ) from None
        if not isinstance(found, dict):
            raise RecordError(f"{file} returns {shown(found)} for this record. Make it return a dict")
        return found


@cache
def _function(file: str, _code: bytes) -> Callable[..., Any]:
    """Loaded in each process, since a function from a file cannot be sent to another."""
    try:
        return runpy.run_path(str(Path(file).expanduser()))["transform"]
    except Exception as error:  # The user's code.
        raise UserError(
            f"{file}: does not load ({type(error).__name__}: {cause(error)}). Define transform(data, num_sample, rng)."
        ) from None


def _template(text: str) -> dict[str, str]:
    try:
        found = json.loads(text)
        if set(found) - {"system"} in ({"prompt", "answer"}, {"text"}) and set(map(type, found.values())) == {str}:
            return found
    except (ValueError, TypeError, AttributeError):
        pass
    raise UserError(
        f'The template {text[:200]} is not one such as {{"prompt": "Say {{word}}", "answer": "{{word}}"}}. Fix it.'
    )


def demonstrations(
    query: Chat, draws: Draws, pool: Sequence[Chat], weights: Sequence[float]
) -> tuple[list[Chat], bool]:
    """k others of `pool`, and whether it had so many. None has the query's question."""
    edges = list(accumulate(weights))
    wanted = bisect_right(edges, draws.uniform("demonstrations") * edges[-1])
    chosen: list[Chat] = []
    question = _split(query)[1][:1]
    order: dict[int, int] = {}  # A Fisher-Yates shuffle, of which only the swaps that are made are kept.
    for number in range(len(pool)):
        if len(chosen) == wanted:
            break
        other = number + int(draws.uniform("demonstration", number) * (len(pool) - number))
        picked = order.get(other, other)
        order[other] = order.get(number, number)
        if _split(pool[picked])[1][:1] != question:
            chosen.append(pool[picked])
    return chosen, len(chosen) == wanted


def demonstrated(query: Chat, shots: Sequence[Chat]) -> Chat:
    """The query with the turns of these chats before it, untrained."""
    system, own = _split(query)
    turns = [turn for shot in shots for turn in _split(shot)[1]]
    turns = [turn | {"weight": 0} if turn["role"] == "assistant" or "weight" in turn else turn for turn in turns]
    return replace(query, messages=system + turns + own, prompt=query.prompt + len(turns))


def _split(chat: Chat) -> tuple[list[Message], list[Message]]:
    opening = int(chat.messages[0]["role"] == "system")
    return chat.messages[:opening], chat.messages[opening:]
