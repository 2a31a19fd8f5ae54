"""What a task makes of stored examples: their sequences, and the tokens and targets of those."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from padless.config.options import MaskingOptions
from padless.data.encoding.tokenizer import MaskTokens
from padless.data.store.index import Index
from padless.planning.host_batch import HostBatch, Readable, read_spans
from padless.planning.sequences import Sequences, SplitResult, split_examples
from padless.tasks.masked.splitter import Masked
from padless.tasks.translation.splitter import Translation


class Splitter(Protocol):
    unit: ClassVar[str]  # What --step-tokens counts: "tokens" or "targets".

    def make(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        """Every epoch has as many sequences and tokens."""

    def read(self, store: Readable, sequences: Sequences) -> HostBatch: ...

    def counts(self, sequences: Sequences) -> dict[str, int] | None:
        """What each loss is divided by. None if only their tokens tell."""


@dataclass(frozen=True)
class Causal:
    unit: ClassVar[str] = "tokens"
    max_length: int
    start_id: int | None = None
    max_chat_length: int | None = None  # In a stream, whose longest chat is not known. By default, `max_length`.

    def make(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        bos = self.start_id is not None
        return split_examples(index, chosen, self.max_length, bos=bos, max_chat_length=self.max_chat_length)

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        return HostBatch.shifted(*read_spans(store, sequences, self.start_id), sequences.sizes)

    def counts(self, sequences: Sequences) -> dict[str, int] | None:
        return {"loss": int(sequences.targets.sum())}


def objective_for(
    task: str,
    max_length: int,
    start_id: int | None,
    end_id: int,
    masks: MaskTokens | None,
    masking: MaskingOptions,
    seed: int,
) -> Splitter:
    """For a store, or a stream, with these tokens."""
    masking.check_task(task)
    if task == "translation":
        return Translation(max_length, start_id or 0)
    if masks is None or start_id is None:
        return Causal(max_length, start_id)
    return Masked(max_length, start_id, end_id, masks, masking, seed)
