"""A kind of data, from its records to its sequences."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from padless.config import defaults
from padless.config.defaults import PlanDefaults
from padless.data.encoding.spec import EncodingSpec
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.served import TrainedOn, served
from padless.data.store.manifest import Ledger, Manifest
from padless.data.store.store import Store
from padless.errors import UserError
from padless.planning.account import Data, max_length_for
from padless.planning.splitter import SplitSettings, Splitter


@dataclass(frozen=True)
class DataSpec(EncodingSpec):
    """All of a task that needs no torch. Tasks that read the same records may share one, and then share its stores.

    A subclass has a `name`, an `encoder` and a `splitter`. All else has a default.
    """

    max_length: ClassVar[int] = defaults.MAX_LENGTH  # The default of --max-length.
    is_causal: ClassVar[bool] = False  # Whether no token sees a later one, so that a `Loader` may share prefixes.
    streams_whole_chats: ClassVar[bool] = False  # Whether a stream lets a chat pass that default, as a store does.

    @abstractmethod
    def splitter(self, settings: SplitSettings) -> Splitter:
        """Return the splitter of a store or a stream."""

    def for_stores(self, stores: Sequence[Store]) -> Self:
        """Return the spec with what it learns from all the training data, such as the set of labels."""
        return self

    def describe(self) -> list[tuple[str, str]]:
        """Return labelled lines that show the user what `for_stores` has learned."""
        return []

    def plan_defaults(self, ledgers: Sequence[Ledger]) -> PlanDefaults:
        """Return the default size of a step and number of epochs, for data with these ledgers."""
        return PlanDefaults()

    def describe_framing(self, manifest: Manifest, tokenizer: Tokenizer) -> list[tuple[str, str]]:
        """Return labelled lines that tell the user which tokens begin and end a store's sequences."""
        return []

    def tokenizer_to_save(self, tokenizer: Tokenizer, trained_on: TrainedOn) -> Tokenizer:
        """Return the tokenizer as it is saved with a model that was trained on this kind of data."""
        return tokenizer

    def write_parquet(self, data: Data, file: Path, row_length: int | None) -> int:
        """Write the data for another trainer, packed into rows if there is a `row_length`. Return the rows written."""
        raise UserError(f"{data.store.folder}: only a causal store can be exported. Read it with padless.Loader.")

    def store_splitter(self, store: Store, max_length: int, seed: int = 0) -> Splitter:
        """Return the store's splitter. Held-out data keeps the default `seed`, so that all scores can be compared."""
        manifest = store.manifest
        return self.splitter(SplitSettings(max_length, manifest.start_id, manifest.end_id, manifest.masks, seed))

    def max_length_for(self, stores: Sequence[Store], given: int | None, positions: int | None) -> int:
        """Return --max-length, or its default for these stores and a model with so many `positions`."""
        return max_length_for(stores, given, positions, self.max_length)


@dataclass(frozen=True)
class TextSpec(DataSpec):
    """Data that is written as documents and chats are. The saved tokenizer writes them so too, and stops as trained."""

    def tokenizer_to_save(self, tokenizer: Tokenizer, trained_on: TrainedOn) -> Tokenizer:
        return served(tokenizer, trained_on.encodings, trained_on.stop_ids, from_scratch=trained_on.from_scratch)
