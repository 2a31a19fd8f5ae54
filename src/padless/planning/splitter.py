"""What a task makes of stored examples: their pieces, and the tokens and targets of those."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from padless.config.options import MaskingOptions
from padless.data.encoding.tokenizer import MaskTokens
from padless.data.store.index import Index
from padless.planning.host_batch import Readable, Tokens, read_pieces
from padless.planning.sequences import Made, Pieces, make_pieces
from padless.tasks.masked.splitter import Masked
from padless.tasks.translation.splitter import Translation


class Objective(Protocol):
    unit: ClassVar[str]  # What --step-tokens counts: "tokens" or "targets".

    def make(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> Made:
        """Every epoch has as many pieces and tokens."""

    def read(self, store: Readable, pieces: Pieces) -> Tokens: ...

    def counts(self, pieces: Pieces) -> dict[str, int] | None:
        """What each loss is divided by. None if only their tokens tell."""


@dataclass(frozen=True)
class Causal:
    unit: ClassVar[str] = "tokens"
    max_length: int
    start_id: int | None = None
    max_chat_length: int | None = None  # In a stream, whose longest chat is not known. By default, `max_length`.

    def make(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> Made:
        bos = self.start_id is not None
        return make_pieces(index, chosen, self.max_length, bos=bos, max_chat_length=self.max_chat_length)

    def read(self, store: Readable, pieces: Pieces) -> Tokens:
        return Tokens.shifted(*read_pieces(store, pieces, self.start_id), pieces.sizes)

    def counts(self, pieces: Pieces) -> dict[str, int] | None:
        return {"loss": int(pieces.targets.sum())}


def objective_for(
    task: str,
    max_length: int,
    start_id: int | None,
    end_id: int,
    masks: MaskTokens | None,
    masking: MaskingOptions,
    seed: int,
) -> Objective:
    """For a store, or a stream, with these tokens."""
    masking.check_task(task)
    if task == "translation":
        return Translation(max_length, start_id or 0)
    if masks is None or start_id is None:
        return Causal(max_length, start_id)
    return Masked(max_length, start_id, end_id, masks, masking, seed)
