"""What preparing data needs from a task: how its tokenizer is set up, and how its records become examples."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from padless.config.options import DataOptions
from padless.config.task_settings import TaskSettings
from padless.data.encoding.example import Example
from padless.data.encoding.fields import Fields
from padless.data.encoding.shapes import Dropped
from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.files.inputs import Input, Use


class RecordParser(Protocol):
    """Finds what a record says. Its counters grow as it goes, and whoever reports them clears them."""

    found: Counter[str]  # Records, by the name of their shape.
    unused: Counter[str]  # Fields that were not read.
    reads_pairs: ClassVar[bool]  # Whether a table with no header holds a source and a target in each row.

    @property
    def known(self) -> Collection[str]:
        """The fields that it reads. Readers skip every other column."""

    def recognise(self, record: Fields) -> Any:
        """Return the record's content, in the form that its encoder takes. Raise `RecordError` if it is malformed."""


@runtime_checkable
class LabelParser(Protocol):
    """What a `RecordParser` of labelled records has as well."""

    label_fields: Collection[str]  # In these, a data set's numbers for its classes become their names.
    reads_words: ClassVar[bool]  # Whether plain text and TSV hold a word a line, as CoNLL does.


class RecordEncoder(Protocol):
    """Turns records into examples. It is pickled to worker processes, so it needs neither torch nor transformers."""

    notes: Counter[str]  # For the ledger. Whoever reports them clears them,
    stops: set[int]  # and these, the ids on which answers end.

    @property
    def shapes(self) -> RecordParser: ...

    def draft_of(self, content: Any) -> Any:
        """Do all the work on one record that may fail, so that an error can name its file and line."""

    def encode(self, drafts: Sequence[Any]) -> list[Example | Dropped]:
        """Tokenize many drafts in one call. A `Dropped` among them is passed through."""


@dataclass(frozen=True)
class EncodingSpec(TaskSettings, ABC):
    """The half of a `DataSpec` that makes stores. Its name, version and fields go into the store's key."""

    text_unit: ClassVar[Literal["paragraph"] | None] = None  # The default of --text-unit, if not a whole file.
    learns_vocabulary: ClassVar[bool] = False  # Whether a preset that is given no tokenizer gets one from the data.

    @abstractmethod
    def encoder(self, rules: Rules, options: DataOptions) -> RecordEncoder:
        """Return the encoder for a tokenizer with these `rules`."""

    @property
    def number_fields(self) -> tuple[str, ...]:
        """The fields of a record whose numbers are stored as its `Example.extras`. The encoder does not see them."""
        return ()

    def rules(self, tokenizer: Tokenizer, document_end: str | None = None) -> Rules:
        """Return all of the tokenizer that the encoder needs, as plain data."""
        return tokenizer.rules(document_end)

    def digests(self, tokenizer: Tokenizer, document_end: str | None = None) -> dict[str, str]:
        """Return a digest of each part of the tokenizer that decides the ids: a change can then be named."""
        return self.rules(tokenizer, document_end).digests(tokenizer.vocabulary)

    def find_tokenizer(
        self, name: str | None, sources: Sequence[DataOptions], cache: Path, use: Use, given: Sequence[Input] = ()
    ) -> str | None:
        """Return the tokenizer to load, where no trained model brings one. `name` is the value of --tokenizer."""
        return name

    def set_up_tokenizer(self, tokenizer: Tokenizer, options: DataOptions) -> Tokenizer:
        """Return the loaded tokenizer, with any settings that the options give it."""
        return tokenizer

    def tokenizer_options(self, tokenizer: Tokenizer) -> list[str]:
        """Return the names of the data options that are saved with the tokenizer, and so hold for all sources."""
        return ["add_tokens"]

    def trained_max_length(self, tokenizer: Tokenizer) -> int | None:
        """Return the --max-length that a run has saved with this tokenizer, if any."""
        return None
