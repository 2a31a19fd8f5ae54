"""Records to examples for masked training. Masks and pairs are drawn later, from the words and sentences found here."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.encoder import Draft, Encoder
from padless.data.encoding.example import Example, Kind
from padless.data.encoding.ready import FOREIGN_START, OWN_MASKS, columns_of, ready_ids, ready_masks, with_positions
from padless.data.encoding.shapes import Dropped, Ids, Written, texts_of, well_formed
from padless.errors import RecordError
from padless.tasks.masked.rules import MaskedRules

_CLOSERS = "[\"'\u201d\u2019)\\]\u300d\u300f\uff09]*"
_LINE_END = re.compile(r"\n")
# A full stop ends no sentence after an initial or a short capitalised word, such as Dr, or before a small letter.
_SENTENCE_END = re.compile(
    rf"\n|[\u3002\uff01\uff1f\u0964]+{_CLOSERS}"
    rf"|[.!?](?<!\b\w\.)(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.)(?<!\bProf\.){_CLOSERS}(?=\s+(\S))"
)
_HAN = np.array([0x3400, 0xA000, 0xF900, 0xFB00, 0x20000, 0x323B0])  # Where each of its ranges begins and ends.


class MaskedEncoder(Encoder):
    """An example's `trained` marks the tokens that may be masked or, in one that comes with masks, those that are."""

    _rules: MaskedRules

    def _draft(self, content: Written | Ids) -> Draft | Example | Dropped:
        if not isinstance(content, Ids):
            return self._framed(Draft(Kind.MASKABLE, well_formed("\n\n".join(texts_of(content)))))
        columns = with_positions(columns_of(content.fields), self._rules.masks.mask)
        ids, _, breaks = ready_ids(columns, self._controls.size)
        if breaks:
            raise RecordError("holds several sequences, which would read each other. Give them unpacked")
        if masks := ready_masks(columns, ids, self._controls.size):
            self.notes.update({OWN_MASKS: 1, FOREIGN_START: int(self._rules.start not in ids[:1])})
            masked, ready = masks
            cuts, joined = np.array([len(ids)]), np.zeros(len(ids), bool)
            example = Example(Kind.MASKED, ids, masked, cuts, self._unknown(ids), joined=joined, ready=ready)
            return example if masked.any() else Dropped("no target")
        ids = ids[self._within_frame(ids)]
        return self._maskable(ids, self._inner_pieces[ids], np.zeros(0, np.int64))

    def _encoded(self, drafts: Sequence[Draft]) -> list[Example | Dropped]:
        found = []
        pattern = _LINE_END if self._options.sentences == "lines" else _SENTENCE_END
        every = self._controls.tokenize.tokens([draft.text for draft in drafts], words=True)
        for draft, tokens in zip(drafts, every, strict=True):
            ids, origins = self._controls.real_ids(tokens[:, 0].astype(np.uint32))
            inner = self._within_frame(ids)
            starts, ends, joined = tokens[origins, 1:][inner].T
            stops = [end.end() for end in pattern.finditer(draft.text) if not (end.groups("") or [""])[0].islower()]
            joined = self._chinese_words(draft.text, starts, ends, joined > 0)
            found.append(self._maskable(ids[inner], joined, np.searchsorted(starts, stops)))
        return found

    def _within_frame(self, ids: NDArray[np.uint32]) -> slice:
        """All but a start and an end token that the record brings itself."""
        first = 1 if self._rules.start in ids[:1] else 0
        last = -1 if self._rules.end in ids[-1:] else None
        return slice(first, last)

    def _chinese_words(
        self, text: str, starts: NDArray[np.int64], ends: NDArray[np.int64], joined: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Tokenizers take each character, or each clause, for a word. Between two characters, the segmenter decides."""
        if text.isascii():
            return joined
        is_han = np.searchsorted(_HAN, np.frombuffer(text.encode("utf-32-le"), "<u4"), "right") % 2 == 1
        (touching,) = np.nonzero(starts[1:] == ends[:-1])
        between = starts[touching + 1].clip(1, len(text) - 1)
        inside = touching[is_han[between] & is_han[between - 1]] + 1
        joined[inside] = self._options.segmenter == "spaces"
        if self._options.segmenter == "jieba" and len(inside):
            import rjieba

            joined[inside] = ~np.isin(starts[inside], np.cumsum([len(word) for word in rjieba.cut(text)]))
        return joined

    @cached_property
    def _inner_pieces(self) -> NDArray[np.bool_]:
        """For ids that come without their text: WordPiece spells the rest of a word with ##."""
        found = np.zeros(self._controls.size, bool)
        found[[number for token, number in self._controls.vocabulary.items() if token.startswith("##")]] = True
        return found

    def _maskable(
        self, ids: NDArray[np.uint32], joined: NDArray[np.bool_], stops: NDArray[np.intp]
    ) -> Example | Dropped:
        """`stops` counts the tokens up to the end of each sentence."""
        assert self._rules.start is not None
        framed = np.concatenate([[self._rules.start], ids, [self._rules.end]], dtype=np.uint32, casting="unsafe")
        if not (maskable := ~np.isin(framed, self._rules.masks.special)).any():
            return Dropped("only unknown or special tokens" if len(ids) else "empty")
        cuts = 1 + np.union1d(stops[stops > 0], [len(ids)]).astype(np.int64)
        joined = np.concatenate([[False], joined, [False]])
        no_masks = np.zeros(0, np.int64)
        return Example(Kind.MASKABLE, framed, maskable, cuts, self._unknown(ids), joined=joined, ready=no_masks)
