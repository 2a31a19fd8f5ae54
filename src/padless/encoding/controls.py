"""Control tokens: ids where a template writes them, text where the data does.

Both kinds meet in one rendered string, which must be tokenized in one call to get the model's own ids. So a copy of
the tokenizer reads every control token as text, and gains a stand-in for each, spelled with a random word that no
data holds. The template's control tokens are replaced by their stand-ins, and the ids mapped back.
"""

import json
import re
import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

# Letters and digits alone, so that it passes through a template's filters unchanged. No id depends on it.
SECRET = "x" + secrets.token_hex(8)
_HIDDEN = re.compile(rf"{SECRET}t(\d+)x")


class Controls:
    def __init__(self, stock: Any, template_text: str, *, parse_typed: bool) -> None:
        state = json.loads(stock.backend_tokenizer.to_str())
        state |= {"post_processor": None, "padding": None, "truncation": None}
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

        self.backend: Any = tokenizers.Tokenizer.from_str(json.dumps(state))
        self.backend.encode_special_tokens = not parse_typed
        matching = ("lstrip", "rstrip", "normalized")
        stand_ins = {_stand_in(token["id"]): token for token in tokens}
        self.backend.add_tokens(
            [tokenizers.AddedToken(name, **{key: token[key] for key in matching}) for name, token in stand_ins.items()]
        )
        own = self.backend.get_vocab()
        real = stock.get_vocab() | {name: token["id"] for name, token in stand_ins.items()}
        self._real = np.zeros(max(own.values()) + 1, np.uint32)
        self._real[list(own.values())] = [real[name] for name in own]
        self._slips = np.zeros(len(self._real), bool)
        if not parse_typed:
            self._slips[[own[name] for name in self.ids if name != stock.unk_token]] = True

    def hide(self, value: Any) -> Any:
        """Disguise the control tokens typed anywhere in a JSON value, so that a template takes them for text."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.hide(inner) for inner in value]
        if isinstance(value, str) and not self._parse_typed:
            return self.pattern.sub(lambda match: f"{SECRET}t{self.ids[match[0]]}x", value)
        return value

    def reveal(self, rendered: str) -> tuple[str, int]:
        """The text to tokenize for a template's output, and the number of typed control tokens in it."""
        text = self.pattern.sub(lambda match: _stand_in(self.ids[match[0]]), rendered)
        return _HIDDEN.subn(lambda match: self._names[int(match[1])], text)

    def is_control(self, number: int) -> bool:
        return number in self._names

    def count_typed(self, text: str) -> int:
        return 0 if self._parse_typed else len(self.pattern.findall(text))

    def real_ids(self, encoded: list[int]) -> tuple[NDArray[np.uint32], NDArray[np.intp]]:
        """The model's ids for the copy's, and the place in `encoded` from which each came."""
        ids, origins = np.array(encoded, np.intp), np.arange(len(encoded))
        if self._slips[ids].any():
            # A unigram or word-level model finds `</s>` among its ordinary pieces. Spell it out instead.
            spelled = [self._spell(number) if self._slips[number] else [number] for number in encoded]
            ids, origins = np.concatenate(spelled), np.repeat(origins, [len(letters) for letters in spelled])
        return self._real[ids], origins

    def _spell(self, number: int) -> list[int]:
        return [
            token.id for letter in self.backend.id_to_token(number) for token in self.backend.model.tokenize(letter)
        ]


def _stand_in(number: int) -> str:
    return f"<{SECRET}c{number}>"


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")
