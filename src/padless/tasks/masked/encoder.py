"""Records to examples for masked training. Masks and pairs are drawn later, from the words and sentences found here."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.encoder import Draft, Encoder
from padless.data.encoding.example import Example, Kind
from padless.data.encoding.ready import FOREIGN_START, OWN_MASKS, columns_of, ready_ids, ready_masks, with_positions
from padless.data.encoding.shapes import Dropped, Ids, Written, texts_of
from padless.data.encoding.tokenizing import CONTINUES_WORD, END, ID, START
from padless.errors import RecordError
from padless.tasks.masked.rules import MaskedRules

_CLOSERS = "[\"'\u201d\u2019)\\]\u300d\u300f\uff09]*"
_LINE_END = re.compile(r"\n")
# A full stop ends no sentence after an initial or a short capitalized word, such as Dr, or before a small letter.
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
            return self._document_draft(Kind.MASKABLE, "\n\n".join(texts_of(content)))
        columns = with_positions(columns_of(content.fields), self._rules.masks.mask)
        ids, _, breaks = ready_ids(columns, self._controls.size)
        if breaks:
            raise RecordError("holds several sequences, which would read each other. Give them unpacked")
        own_masks = ready_masks(columns, ids, self._controls.size)
        if own_masks is not None:
            return self._masked_example(ids, *own_masks)
        ids = ids[self._within_frame(ids)]
        return self._maskable_example(ids, self._continues_word[ids], np.zeros(0, np.int64))

    def _masked_example(
        self, ids: NDArray[np.uint32], is_masked: NDArray[np.bool_], ready: NDArray[np.int64]
    ) -> Example | Dropped:
        """Return the example of a record that comes with its masks."""
        self.notes[OWN_MASKS] += 1
        self.notes[FOREIGN_START] += 0 if self._rules.start in ids[:1] else 1
        if not is_masked.any():
            return Dropped("no target")
        cuts = np.array([len(ids)])
        joined = np.zeros(len(ids), bool)
        return Example(Kind.MASKED, ids, is_masked, cuts, self._count_unknown(ids), joined=joined, ready=ready)

    def _encode_drafts(self, drafts: Sequence[Draft]) -> list[Example | Dropped]:
        examples = []
        tables = self._controls.tokenize.tokens([draft.text for draft in drafts], words=True)
        for draft, tokens in zip(drafts, tables, strict=True):
            ids, origins = self._controls.real_ids(tokens[:, ID].astype(np.uint32))
            inner = self._within_frame(ids)
            tokens = tokens[origins][inner]
            starts = tokens[:, START]
            joined = self._join_chinese_words(draft.text, starts, tokens[:, END], tokens[:, CONTINUES_WORD] > 0)
            sentence_ends = np.searchsorted(starts, self._sentence_ends(draft.text))
            examples.append(self._maskable_example(ids[inner], joined, sentence_ends))
        return examples

    def _sentence_ends(self, text: str) -> list[int]:
        """Return the character offset after each sentence."""
        if self._options.sentences == "lines":
            return [match.end() for match in _LINE_END.finditer(text)]
        ends = []
        for match in _SENTENCE_END.finditer(text):
            next_letter = match[1] or ""
            if not next_letter.islower():
                ends.append(match.end())
        return ends

    def _within_frame(self, ids: NDArray[np.uint32]) -> slice:
        """Return the slice of `ids` without any start and end token that the record brings itself."""
        first = 1 if self._rules.start in ids[:1] else 0
        last = -1 if self._rules.end in ids[-1:] else None
        return slice(first, last)

    def _join_chinese_words(
        self, text: str, starts: NDArray[np.int64], ends: NDArray[np.int64], joined: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Return `joined` as --segmenter mends it: tokenizers take each Chinese character, or clause, for a word."""
        if text.isascii():
            return joined
        code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        is_han = np.searchsorted(_HAN, code_points, "right") % 2 == 1
        (touching,) = np.nonzero(starts[1:] == ends[:-1])
        between = starts[touching + 1].clip(1, len(text) - 1)
        inside = touching[is_han[between] & is_han[between - 1]] + 1
        joined[inside] = self._options.segmenter == "spaces"
        if self._options.segmenter == "jieba" and len(inside):
            import rjieba

            word_ends = np.cumsum([len(word) for word in rjieba.cut(text)])
            joined[inside] = ~np.isin(starts[inside], word_ends)
        return joined

    @cached_property
    def _continues_word(self) -> NDArray[np.bool_]:
        """[vocabulary] For ids that come without their text: WordPiece spells the rest of a word with ##."""
        inner_ids = [token_id for token, token_id in self._controls.vocabulary.items() if token.startswith("##")]
        continues_word = np.zeros(self._controls.size, bool)
        continues_word[inner_ids] = True
        return continues_word

    def _maskable_example(
        self, ids: NDArray[np.uint32], joined: NDArray[np.bool_], sentence_ends: NDArray[np.intp]
    ) -> Example | Dropped:
        """Return the framed example. `sentence_ends` counts the tokens up to the end of each sentence."""
        assert self._rules.start is not None
        framed = np.concatenate([[self._rules.start], ids, [self._rules.end]], dtype=np.uint32, casting="unsafe")
        maskable = ~np.isin(framed, self._rules.masks.special)
        if not maskable.any():
            return Dropped("only unknown or special tokens" if len(ids) else "empty")
        cuts = 1 + np.union1d(sentence_ends[sentence_ends > 0], [len(ids)]).astype(np.int64)
        joined = np.concatenate([[False], joined, [False]])
        no_masks = np.zeros(0, np.int64)
        return Example(Kind.MASKABLE, framed, maskable, cuts, self._count_unknown(ids), joined=joined, ready=no_masks)
