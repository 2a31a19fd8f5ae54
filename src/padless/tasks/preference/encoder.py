"""Records of preference data to examples. Each side is a sequence, whose targets are its answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from padless.config.options import DataOptions
from padless.data.encoding.encoder import COMPARED, Draft, Encoder
from padless.data.encoding.example import Example, Kind
from padless.data.encoding.framing import Frame, FramedRules
from padless.data.encoding.group_encoder import single_sequences
from padless.data.encoding.joined import BLANK_LINE
from padless.data.encoding.shapes import Chat, Document, Dropped, Ids, Written, texts_of
from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.errors import RecordError
from padless.tasks.preference.shapes import Judged, PairShapes

GOOD = "single answers that are labelled good"
BAD = "single answers that are labelled bad"
MARGINS = "pairs with a margin, which only --task reward reads"
BARE_TEXTS = "pairs of plain texts with no prompt, which are compared whole"


@dataclass(frozen=True)
class EncoderRules(FramedRules):
    """Those by which a prompt and its answer are written as `tokenizer(prompt, answer)` does."""

    def _vocabulary_identity(self, vocabulary: dict[str, int]) -> object:
        return [vocabulary, self.frame.pair]  # A causal model with this tokenizer must not take these stores.


def framed_if_encoder(rules: Rules, tokenizer: Tokenizer) -> Rules:
    """Return `EncoderRules` for a tokenizer that begins with [CLS] and has no chat template, and else `rules`."""
    frame = Frame.of(tokenizer)
    if rules.has_template or frame.pair[0] != [tokenizer.hf_tokenizer.cls_token_id] or not all(frame.pair):
        return rules
    return EncoderRules(**vars(rules), frame=frame)


class _FramingEncoder(Encoder):
    """Writes [CLS] prompt [SEP] answer [SEP]. The turns within each are joined by blank lines."""

    _rules: FramedRules

    def _draft(self, content: Written | Ids) -> Example | Dropped:
        opening, between, closing = self._rules.frame.pair
        texts = texts_of(content)
        prompt = content.prompt if isinstance(content, Chat) else 0
        if isinstance(content, Chat) and any("tool_calls" in message for message in content.messages):
            raise RecordError("its tool calls have no place in an encoder's two texts. Pass --chat-template plain")
        drafts = [self._document_draft(Kind.GROUP, BLANK_LINE.join(part)) for part in (texts[:prompt], texts[prompt:])]
        tokenized = self._controls.tokenize.ids([draft.text for draft in drafts])
        asked, answered = (self._controls.real_ids(ids)[0].tolist() for ids in tokenized)
        if not answered:
            return Dropped("empty answer")
        context = [*opening, *asked, *between] if prompt else opening
        example = Example.group([(context, answered + closing)])
        return replace(example, unknown=self._count_unknown(example.ids))


@dataclass(frozen=True)
class _PairDraft:
    judged: Judged
    sides: list[Draft | Example | Dropped]


class PairEncoder:
    """The `RecordEncoder` of preference data.

    An example has the extras "label" and "margin", and two cuts for each side: where its answer begins, and its end.
    """

    def __init__(self, rules: Rules, options: DataOptions) -> None:
        is_framed = isinstance(rules, FramedRules)
        self._encoder = _FramingEncoder(rules, options) if is_framed else Encoder(rules, options)
        joins_prompts = options.plain_prompts or not rules.has_template
        self.shapes = PairShapes(options, template="".join(rules.templates.values()), joins_prompts=joins_prompts)
        self.notes = self._encoder.notes
        self.stops = self._encoder.stops

    def draft_of(self, content: Judged | Dropped) -> _PairDraft | Dropped:
        if isinstance(content, Dropped):
            return content
        before = self.notes.copy()
        sides = []
        noted = before
        for side in content.sides:  # The ledger counts records, so what both sides note is noted once.
            sides.append(self._encoder.draft_of(side))
            noted = noted | self.notes
            self.notes.clear()
            self.notes.update(before)
        self.notes.update(noted - before)
        return _PairDraft(content, sides)

    def encode(self, drafts: Sequence[_PairDraft | Example | Dropped]) -> list[Example | Dropped]:
        every_side = [side for draft in drafts if isinstance(draft, _PairDraft) for side in draft.sides]
        encoded = iter(self._encoder.encode(every_side))
        results = []
        for draft in drafts:
            if isinstance(draft, _PairDraft):
                results.append(self._example(draft.judged, [next(encoded) for _ in draft.sides]))
            else:
                results.append(draft)
        return results

    def _example(self, judged: Judged, encoded: list[Example | Dropped]) -> Example | Dropped:
        sides = single_sequences(encoded, "answer of several turns, which the chat template rewrites")
        if isinstance(sides, Dropped):
            return sides
        if len(sides) == 2 and np.array_equal(sides[0].ids, sides[1].ids):
            return Dropped("equal sides")

        verdict = GOOD if judged.is_good else BAD
        self.notes[COMPARED if len(sides) == 2 else verdict] += 1
        if judged.margin:
            self.notes[MARGINS] += 1
        if len(sides) == 2 and isinstance(judged.sides[0], Document):
            self.notes[BARE_TEXTS] += 1
        starts = np.cumsum([0, *(len(side.ids) for side in sides[:-1])])
        cuts = np.array([(side.trained.argmax(), len(side.ids)) for side in sides]) + starts[:, None]
        return Example(
            Kind.CHAT if sides[0].kind == Kind.CHAT else Kind.GROUP,
            np.concatenate([side.ids for side in sides]),
            np.concatenate([side.trained for side in sides]),
            cuts.ravel(),
            sum(side.unknown for side in sides),
            breaks=tuple(starts[1:].tolist()),
            extras={"label": float(judged.is_good), "margin": judged.margin},
        )
