"""What the planner needs from a task: the sequences that stored examples make, and the tokens of those."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from padless.data.store.index import Index, Integers
from padless.planning.host_batch import Columns, HostBatch, Readable
from padless.planning.sequences import Sequences, SplitResult, Tally


@dataclass(frozen=True)
class SplitSettings:
    """What a splitter is told of the run, and of the store or stream."""

    max_length: int
    start_id: int | None = None
    end_id: int = 0
    vocabulary: dict[str, Any] | None = None  # What `Rules.split_settings` gave.
    seed: int = 0
    max_chat_length: int | None = None  # In a stream, whose longest chat is not known. By default, `max_length`.


@dataclass(frozen=True)
class Splitter(ABC):
    """All of it runs in NumPy, and all that it draws follows from the seed, the epoch and the example."""

    step_unit: ClassVar[Literal["tokens", "targets"]] = "tokens"  # What --step-tokens counts.
    makes_groups: ClassVar[bool] = False  # Whether some of its sequences must share a micro-batch.

    settings: SplitSettings
    extras: tuple[str, ...] = field(default=(), kw_only=True)  # The names of the `Example.extras` that it reads.

    @abstractmethod
    def split(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        """Return the chosen examples' sequences, reading no token. Every epoch has as many, and as many tokens."""

    @abstractmethod
    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        """Return the tokens and targets of these sequences, in their order."""

    def denominators(self, sequences: Sequences) -> dict[str, int] | None:
        """Return what each loss of a step of these sequences is divided by, or None if only their tokens can tell."""
        return {"loss": int(sequences.targets.sum())}

    def counterparts(self, sequences: Sequences) -> Sequences | None:
        """Return the lines on which a step of these has its `Task.step_statistics` taken, if not on its own."""
        return None

    def filler(self) -> HostBatch:
        """Return a batch with no target, for a rank that has fewer micro-batches than another."""
        return replace(HostBatch.filler(), extras={name: np.zeros(0, np.float32) for name in self.extras})

    def read_extras(self, store: Readable, sequences: Sequences) -> Columns:
        """Return each of the `extras` as [sequences], in which a sequence has its example's."""
        if not self.extras:
            return {}
        places = [store.locate(example) for example in sequences.for_each_sequence(sequences.examples).tolist()]
        values = np.array([[shard.extra(name, number) for shard, number in places] for name in self.extras], np.float32)
        return dict(zip(self.extras, values, strict=True))

    def check(self, tally: Tally, place: str, what: str) -> None:
        """Refuse, or warn of, data that cannot train as asked. `what` is "data" or "held-out data"."""
        return None

    def state_identity(self) -> dict[str, Any]:
        """Return its settings that a `Loader`'s or a `Stream`'s state must agree on, as JSON."""
        return {}

    def padded_lengths(self, sequences: Sequences) -> Integers:
        """Return [sides, sequences]: the lengths that a trainer that pads would pad, each side by itself."""
        return sequences.longest[None]

    @property
    def fits_rows(self) -> bool:
        """Whether its sequences can be packed into rows of a fixed length."""
        return True
