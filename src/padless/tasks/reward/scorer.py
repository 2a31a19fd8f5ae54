"""What `predict` needs of a reward model. An answer is written just as a side of a pair is in training."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from padless.config.options import DataOptions
from padless.data.encoding.fields import PREFERENCES, Fields, is_blank, tidied
from padless.data.encoding.framing import FramedRules
from padless.data.encoding.ready import NO_LABEL
from padless.data.encoding.shapes import Dropped
from padless.data.encoding.tokenizer import Rules
from padless.data.preparing.contents import Contents
from padless.data.readers.read import Reader
from padless.data.readers.record import Record
from padless.planning.host_batch import HostBatch
from padless.tasks.preference.encoder import PairEncoder
from padless.tasks.preference.shapes import Judged, PairShapes
from padless.tasks.task import Query


class Scorer:
    """The `Predictor` of a reward model: one score for a text or an answer, and two for a pair."""

    result_key = "score"

    def __init__(self, rules: Rules, options: DataOptions, max_length: int) -> None:
        self._encoder = PairEncoder(rules, options)
        self._contents = Contents(_AnswersAndPairs(self._encoder.shapes), options)
        self._has_types = isinstance(rules, FramedRules) and rules.frame.first_type_between is not None
        self._max_length = max_length

    def reader(self) -> Reader:
        return self._contents.reader()

    def encode(self, record: Record) -> Query | Dropped:
        content, _ = self._contents(record)
        # Each side alone, so that two equal ones get their scores too.
        parts = [content] if isinstance(content, Dropped) else [Judged((side,)) for side in content.sides]
        sides = []
        for example in self._encoder.encode([self._encoder.draft_of(part) for part in parts]):
            if isinstance(example, Dropped):
                return example
            if len(example.ids) > self._max_length:
                return Dropped(f"{len(example.ids):,} tokens, and --max-length is {self._max_length:,}")
            ids = example.ids.astype(np.int64)
            types = example.trained.astype(np.int64) if self._has_types else None
            sides.append(HostBatch(np.array([len(ids)]), ids, np.full_like(ids, NO_LABEL), types))
        return Query(HostBatch.join(sides), _scores)


def _scores(logits: NDArray[np.float32]) -> dict[str, Any]:
    names = ["score"] if len(logits) == 1 else ["chosen_score", "rejected_score"]
    return dict(zip(names, logits[:, 0].tolist(), strict=True))


class _AnswersAndPairs:
    """The `RecordParser` of pairs, and of answers that nobody has judged."""

    reads_pairs: ClassVar[bool] = False

    def __init__(self, pairs: PairShapes) -> None:
        self._pairs = pairs
        self.known = pairs.known
        self.found = pairs.found
        self.unused = pairs.unused

    def recognise(self, record: Fields) -> Judged | Dropped:
        is_pair = any(not is_blank(value) for name, value in tidied(record).items() if name in PREFERENCES)
        return self._pairs.recognise(record) if is_pair else self._pairs.unjudged(record)
