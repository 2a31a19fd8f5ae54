"""Control tokens: ids where a template writes them, text where the data does.

Both kinds meet in one rendered string, which must be tokenized in one call to get the model's own ids. So a copy of
the tokenizer reads every control token as text, and gains a stand-in for each, spelled with a random word that no
data holds. The template's control tokens are replaced by their stand-ins, and the ids mapped back.
"""

import json
import re
import secrets
from collections.abc import Callable, Container, Iterable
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
    """A tokenizer that tells a template's control tokens from those that are typed in the data."""

    def __init__(self, backend: str, template_text: str, *, parse_typed: bool) -> None:
        """`backend` is the content of a tokenizer.json. With `parse_typed`, typed control tokens are tokens too."""
        self._rebuild = partial(Controls, backend, template_text, parse_typed=parse_typed)
        self._parse_typed = parse_typed
        state = json.loads(backend)
        state |= {"post_processor": None, "padding": None, "truncation": None}
        model = state["model"]
        if model.get("dropout"):  # BPE's, which would give other ids each time.
            model["dropout"] = None
        self.vocabulary = _vocabulary_of(state)
        self.size = max(self.vocabulary.values()) + 1
        self.unknown: int | None = model.get("unk_id", self.vocabulary.get(model.get("unk_token")))

        # Some vocabularies add runs of white space as tokens; a template that writes those means no control by it.
        control_tokens = [
            token
            for token in state["added_tokens"]
            if token["content"].strip() and (token["special"] or token["content"] in template_text)
        ]
        for token in control_tokens:
            token["special"] = True
        self.ids: dict[str, int] = {token["content"]: token["id"] for token in control_tokens}
        self.pattern = _any_of(self.ids)
        self._names = {token_id: name for name, token_id in self.ids.items()}

        self._backend = tokenizers.Tokenizer.from_str(json.dumps(state))
        self._backend.encode_special_tokens = not parse_typed
        self.tokenize = Tokenize(self._backend, state)
        stand_ins = {_stand_in(token["id"]): token for token in control_tokens}
        self._backend.add_tokens([_matching_like(token, name) for name, token in stand_ins.items()])

        # Two tables, indexed by the copy's ids.
        copy_ids = self._backend.get_vocab()
        model_ids = self.vocabulary | {name: token["id"] for name, token in stand_ins.items()}
        self._model_ids = np.zeros(max(copy_ids.values()) + 1, np.uint32)
        self._model_ids[list(copy_ids.values())] = [model_ids[name] for name in copy_ids]
        self._is_typed_control = np.zeros(len(self._model_ids), bool)
        if not parse_typed:
            typed_ids = [copy_ids[name] for name, token_id in self.ids.items() if token_id != self.unknown]
            self._is_typed_control[typed_ids] = True

    def __reduce__(self) -> tuple[Callable[[], "Controls"], tuple[()]]:
        """Each process builds its own, around its own secret."""
        return self._rebuild, ()

    def hide(self, value: Any, keep: Container[str] = ()) -> Any:
        """Return a JSON value with its typed control tokens disguised, so that a template takes them for text.

        Those in `keep` stay tokens.
        """
        if self._parse_typed:
            return value
        if isinstance(value, dict):
            return {self.hide(key, keep): self.hide(item, keep) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item, keep) for item in value]
        if isinstance(value, str) and self.pattern.search(value):
            return self.pattern.sub(lambda match: match[0] if match[0] in keep else _hidden(self.ids[match[0]]), value)
        return value

    def hidden_offset(self, text: str, offset: int, keep: Container[str] = ()) -> int:
        """Return where an offset into `text` lies once that is hidden. One in a control token moves to its start."""
        for control in self.pattern.finditer(text):
            if control.start() < offset < control.end():
                offset = control.start()
        return len(self.hide(text[:offset], keep))

    def reveal(self, rendered: str) -> tuple[str, int]:
        """Return the text to tokenize for a template's output, and the number of typed control tokens in it."""
        text = self.pattern.sub(lambda match: _stand_in(self.ids[match[0]]), rendered)
        return _HIDDEN.subn(lambda match: self._names[int(match[1])], text)

    def is_control(self, token_id: int) -> bool:
        return token_id in self._names

    def count_typed(self, text: str) -> int:
        """Return how many control tokens in the text will be kept as text."""
        return 0 if self._parse_typed else len(self.pattern.findall(text))

    def real_ids(self, ids: NDArray[np.uint32]) -> tuple[NDArray[np.uint32], NDArray[np.intp] | slice]:
        """Return the model's ids for the copy's, and the index in `ids` from which each came."""
        is_typed = self._is_typed_control[ids]
        if not is_typed.any():
            return self._model_ids[ids], slice(None)
        # A unigram or word-level model finds `</s>` among its ordinary pieces. Spell it out instead.
        spellings = [self._spell(token_id) for token_id in ids[is_typed].tolist()]
        counts = np.ones(len(ids), np.intp)
        counts[is_typed] = [len(spelling) for spelling in spellings]
        origins = np.repeat(np.arange(len(ids)), counts)
        ids = ids[origins]
        ids[is_typed[origins]] = np.concatenate(spellings)
        return self._model_ids[ids], origins

    def _spell(self, token_id: int) -> list[int]:
        """Return the ids of a token's text, one letter at a time."""
        text = self._backend.id_to_token(token_id)
        assert text is not None
        ids = []
        for letter in text:
            ids += [token.id for token in self._backend.model.tokenize(letter)]
        return ids


def _vocabulary_of(state: dict[str, Any]) -> dict[str, int]:
    """Return the id of each token in a tokenizer.json, added ones included."""
    vocabulary = state["model"]["vocab"]
    if isinstance(vocabulary, list):  # A unigram model lists its pieces with their scores.
        vocabulary = {piece: token_id for token_id, (piece, _) in enumerate(vocabulary)}
    return vocabulary | {token["content"]: token["id"] for token in state["added_tokens"]}


def _matching_like(token: dict[str, Any], content: str) -> tokenizers.AddedToken:
    """Return a new token that treats the text around it as `token` does."""
    return tokenizers.AddedToken(
        content, lstrip=token["lstrip"], rstrip=token["rstrip"], normalized=token["normalized"]
    )


def _hidden(token_id: int) -> str:
    return f"{SECRET}t{token_id}x"


def _stand_in(token_id: int) -> str:
    return f"{STAND_IN}{token_id}>"


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the longest of the words. With no words, it never matches."""
    longest_first = sorted(words, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
