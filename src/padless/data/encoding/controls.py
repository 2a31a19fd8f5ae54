"""Control tokens: ids where a template writes them, text where the data does.

Both kinds meet in one rendered string, which must be tokenized in one call to get the model's own ids. So a copy of
the tokenizer reads every control token as text, and gains a stand-in for each, spelled with a random word that no
data holds. The template's control tokens are replaced by their stand-ins, and the ids mapped back.
"""

import json
import re
import secrets
from collections.abc import Container, Iterable
from functools import partial
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from padless.data.encoding.tokenizing import Tokenize

# Letters and digits alone, so that it passes through a template's filters unchanged. No id depends on it.
SECRET = "x" + secrets.token_hex(8)
STAND_IN = f"<{SECRET}c"  # Then a control token's id, and ">".
_HIDDEN = re.compile(rf"{SECRET}t(\d+)x")


class Controls:
    def __init__(self, backend: str, template_text: str, *, parse_typed: bool) -> None:
        """`backend` is the content of a tokenizer.json."""
        self._anew = partial(Controls, backend, template_text, parse_typed=parse_typed)
        state = json.loads(backend)
        state |= {"post_processor": None, "padding": None, "truncation": None}
        if state["model"].get("dropout"):  # BPE's, which would give other ids each time.
            state["model"]["dropout"] = None
        vocabulary = state["model"]["vocab"]
        if isinstance(vocabulary, list):
            vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
        vocabulary = vocabulary | {token["content"]: token["id"] for token in state["added_tokens"]}
        self.vocabulary: dict[str, int] = vocabulary
        self.size: int = max(vocabulary.values()) + 1
        self.unknown: int | None = state["model"].get("unk_id", vocabulary.get(state["model"].get("unk_token")))
        # Some vocabularies add runs of white space as tokens; a template that writes those means no control by it.
        tokens = [
            token
            for token in state["added_tokens"]
            if token["content"].strip() and (token["special"] or token["content"] in template_text)
        ]
        for token in tokens:
            token["special"] = True
        self.ids: dict[str, int] = {token["content"]: token["id"] for token in tokens}
        self.pattern = _any_of(self.ids)
        self._names = {number: name for name, number in self.ids.items()}
        self._parse_typed = parse_typed

        self._backend: Any = tokenizers.Tokenizer.from_str(json.dumps(state))
        self._backend.encode_special_tokens = not parse_typed
        self.tokenize = Tokenize(self._backend, state)
        matching = ("lstrip", "rstrip", "normalized")
        stand_ins = {_stand_in(token["id"]): token for token in tokens}
        self._backend.add_tokens(
            [tokenizers.AddedToken(name, **{key: token[key] for key in matching}) for name, token in stand_ins.items()]
        )
        own = self._backend.get_vocab()
        real = vocabulary | {name: token["id"] for name, token in stand_ins.items()}
        self._real = np.zeros(max(own.values()) + 1, np.uint32)
        self._real[list(own.values())] = [real[name] for name in own]
        self._slips = np.zeros(len(self._real), bool)
        if not parse_typed:
            self._slips[[own[name] for name, number in self.ids.items() if number != self.unknown]] = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Each process builds its own, around its own secret."""
        return self._anew, ()

    def hide(self, value: Any, keep: Container[str] = ()) -> Any:
        """Disguise the control tokens typed anywhere in a JSON value, so that a template takes them for text.

        Those in `keep` stay tokens.
        """
        if self._parse_typed:
            return value
        if isinstance(value, dict):
            return {self.hide(key, keep): self.hide(inner, keep) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.hide(inner, keep) for inner in value]
        if isinstance(value, str) and self.pattern.search(value):
            return self.pattern.sub(lambda match: match[0] if match[0] in keep else _hidden(self.ids[match[0]]), value)
        return value

    def hidden_offset(self, text: str, offset: int, keep: Container[str] = ()) -> int:
        """Where an offset into `text` lies once that is hidden. One inside a control token moves to its start."""
        for control in self.pattern.finditer(text):
            if control.start() < offset < control.end():
                offset = control.start()
        return len(self.hide(text[:offset], keep))

    def reveal(self, rendered: str) -> tuple[str, int]:
        """The text to tokenize for a template's output, and the number of typed control tokens in it."""
        text = self.pattern.sub(lambda match: _stand_in(self.ids[match[0]]), rendered)
        return _HIDDEN.subn(lambda match: self._names[int(match[1])], text)

    def is_control(self, number: int) -> bool:
        return number in self._names

    def count_typed(self, text: str) -> int:
        return 0 if self._parse_typed else len(self.pattern.findall(text))

    def real_ids(self, ids: NDArray[np.uint32]) -> tuple[NDArray[np.uint32], NDArray[np.intp] | slice]:
        """The model's ids for the copy's, and the place in `ids` from which each came."""
        if not (slips := self._slips[ids]).any():
            return self._real[ids], slice(None)
        # A unigram or word-level model finds `</s>` among its ordinary pieces. Spell it out instead.
        spelled = [self._spell(number) for number in ids[slips].tolist()]
        counts = np.ones(len(ids), np.intp)
        counts[slips] = [len(letters) for letters in spelled]
        origins = np.repeat(np.arange(len(ids)), counts)
        ids = ids[origins]
        ids[slips[origins]] = np.concatenate(spelled)
        return self._real[ids], origins

    def _spell(self, number: int) -> list[int]:
        return [
            token.id for letter in self._backend.id_to_token(number) for token in self._backend.model.tokenize(letter)
        ]


def _hidden(number: int) -> str:
    return f"{SECRET}t{number}x"


def _stand_in(number: int) -> str:
    return f"{STAND_IN}{number}>"


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")
