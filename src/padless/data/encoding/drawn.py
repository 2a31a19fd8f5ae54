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

from padless.config.options import DataOptions
from padless.data.encoding.dotted_paths import value_at
from padless.data.encoding.fields import Fields, shown
from padless.data.encoding.messages import Message
from padless.data.encoding.shapes import Chat
from padless.data.readers.record import EVERY_FIELD, tidy
from padless.errors import RecordError, UserError, cause

FEWER = "records with fewer demonstrations than drawn, for lack of other records near them"
NO_ROOM = "records with fewer demonstrations than drawn, so that the query fits"
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_PARTS = ({"prompt", "answer"}, {"text"}, {"prompt", "chosen", "rejected"}, {"prompt", "chosen", "rejected", "margin"})


class Draws:
    """Random numbers from a hash of the seed, a record and its line: no other record, file or process plays a part."""

    def __init__(self, seed: int, place: object, fields: Fields) -> None:
        content = {name: value for name, value in fields.items() if value is not None}
        self._key = hashlib.blake2b(json.dumps([seed, place, content], default=str).encode()).digest()

    def uniform(self, purpose: str, number: int = 0) -> float:
        """Return a number in [0, 1), which is always the same for the same arguments."""
        digest = hashlib.blake2b(f"{purpose} {number}".encode(), key=self._key, digest_size=6).digest()
        return int.from_bytes(digest) / 2**48


class Rewriter:
    """Turns a record's own fields into those of a known shape, by --templates or by the user's --transform."""

    def __init__(self, options: DataOptions) -> None:
        self._templates = [_parse_template(text) for text in options.templates or ()]
        self._transform = options.transform
        self.known: Collection[str] = _fields_read_by(self._templates)
        if self._transform:
            self.known = EVERY_FIELD
            self._code = Path(self._transform).expanduser().read_bytes()
            _load_transform(self._transform, self._code)  # So that a broken file is refused before any record is read.

    def __call__(self, fields: Fields, draws: Draws) -> Fields:
        if self._transform:
            return self._apply_transform(self._transform, fields, draws)
        index = int(draws.uniform("template") * len(self._templates))

        def fill(match: re.Match[str]) -> str:
            path = match[1]
            if path is None:
                return match[0][0]  # A doubled brace stands for one.
            try:
                value = value_at(path, fields)
            except RecordError as error:
                raise RecordError(f"template {index + 1} does not fit this record, which {error}") from None
            if value is None or isinstance(value, str):
                return value or ""
            return json.dumps(value, ensure_ascii=False, default=str)

        parts = self._templates[index].items()
        return {"completion" if part == "answer" else part: _FIELD.sub(fill, text) for part, text in parts}

    def _apply_transform(self, file: str, fields: Fields, draws: Draws) -> Fields:
        rng = random.Random(int(draws.uniform("transform") * 2**48))
        try:
            result = _load_transform(file, self._code)(fields, 1, rng)
        except Exception as error:  # The user's code.
            raise RecordError(
                f"{file} raises {type(error).__name__} on this record ({cause(error)}). Mend it"
            ) from None
        if not isinstance(result, dict):
            raise RecordError(f"{file} returns {shown(result)} for this record. Make it return a dict")
        return result


def _fields_read_by(templates: list[dict[str, str]]) -> set[str]:
    """Return the tidy name of each path in the templates, and of the field at which it starts."""
    names = set()
    for template in templates:
        for text in template.values():
            for path in filter(None, _FIELD.findall(text)):
                names.add(tidy(path))
                names.add(tidy(path.partition(".")[0]))
    return names


@cache
def _load_transform(file: str, _code: bytes) -> Callable[[Fields, int, random.Random], object]:
    """Return the file's `transform`. Each process loads it, since a function from a file cannot be pickled."""
    try:
        return runpy.run_path(str(Path(file).expanduser()))["transform"]
    except Exception as error:  # The user's code.
        raise UserError(
            f"{file}: does not load ({type(error).__name__}: {cause(error)}). Define transform(data, num_sample, rng)."
        ) from None


def _parse_template(text: str) -> dict[str, str]:
    try:
        template = json.loads(text)
        has_parts = set(template) - {"system"} in _PARTS
        if has_parts and all(isinstance(part, str) for part in template.values()):
            return template
    except (ValueError, TypeError, AttributeError):
        pass
    raise UserError(
        f'The template {text[:200]} is not one such as {{"prompt": "Say {{word}}", "answer": "{{word}}"}}. Fix it.'
    )


def demonstrations(
    query: Chat, draws: Draws, pool: Sequence[Chat], weights: Sequence[float]
) -> tuple[list[Chat], bool]:
    """Return k chats of `pool`, and whether it had so many. `weights` are those of k = 0, 1, 2...

    None of them has the query's question.
    """
    edges = list(accumulate(weights))
    wanted = bisect_right(edges, draws.uniform("demonstrations") * edges[-1])
    chosen: list[Chat] = []
    question = _first_turn(query)
    order: dict[int, int] = {}  # A Fisher-Yates shuffle, of which only the swaps that are made are kept.
    for number in range(len(pool)):
        if len(chosen) == wanted:
            break
        other = number + int(draws.uniform("demonstration", number) * (len(pool) - number))
        picked = order.get(other, other)
        order[other] = order.get(number, number)
        if _first_turn(pool[picked]) != question:
            chosen.append(pool[picked])
    return chosen, len(chosen) == wanted


def demonstrated(query: Chat, shots: Sequence[Chat]) -> Chat:
    """Return the query with the turns of these chats before it, untrained."""
    context = []
    for shot in shots:
        _, turns = _split_off_system(shot)
        for turn in turns:
            may_be_trained = turn["role"] == "assistant" or "weight" in turn
            context.append(turn | {"weight": 0} if may_be_trained else turn)
    system, turns = _split_off_system(query)
    return replace(query, messages=system + context + turns, prompt=query.prompt + len(context))


def _first_turn(chat: Chat) -> list[Message]:
    _, turns = _split_off_system(chat)
    return turns[:1]


def _split_off_system(chat: Chat) -> tuple[list[Message], list[Message]]:
    count = 1 if chat.messages[0]["role"] == "system" else 0
    return chat.messages[:count], chat.messages[count:]
