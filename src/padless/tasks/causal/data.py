"""Documents and chats. An overlong document is split, and an overlong chat is cut after a whole answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.config import defaults
from padless.config.defaults import PlanDefaults
from padless.config.options import DataOptions
from padless.data.encoding.encoder import Encoder
from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.data.store.index import Index
from padless.data.store.manifest import Ledger, Manifest
from padless.errors import UserError
from padless.planning.account import Data
from padless.planning.data_spec import TextSpec
from padless.planning.host_batch import HostBatch, Readable, read_spans
from padless.planning.sequences import Sequences, SplitResult, split_examples
from padless.planning.splitter import SplitSettings, Splitter


@dataclass(frozen=True)
class CausalSplitter(Splitter):
    def split(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        settings = self.settings
        has_bos = settings.start_id is not None
        return split_examples(index, chosen, settings.max_length, bos=has_bos, max_chat_length=settings.max_chat_length)

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        ids, trained = read_spans(store, sequences, self.settings.start_id)
        return replace(HostBatch.shifted(ids, trained, sequences.sizes), extras=self.read_extras(store, sequences))


@dataclass(frozen=True)
class CausalData(TextSpec):
    """Documents and chats, read as `--task causal` reads them. The loss is divided by the step's targets.

    Args:
        extras: Fields that hold a number in every record, such as "weight". Each of a record's sequences has them in
            `batch.extras`.
    """

    name = "causal"
    flags = (
        "--chat-template",
        "--template-args",
        "--train-on",
        "--plain-prompts",
        "--document-end",
        "--group-by-prefix",
    )
    is_causal = True
    streams_whole_chats = True

    extras: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.extras, str):
            raise UserError(f"extras takes several names. Write extras=({self.extras!r},).")
        object.__setattr__(self, "extras", tuple(self.extras))

    @property
    def number_fields(self) -> tuple[str, ...]:
        return self.extras

    def identity(self) -> dict[str, Any]:
        return {name: value for name, value in super().identity().items() if (name, value) != ("extras", [])}

    def encoder(self, rules: Rules, options: DataOptions) -> Encoder:
        return Encoder(rules, options)

    def splitter(self, settings: SplitSettings) -> CausalSplitter:
        return CausalSplitter(settings, extras=self.extras)

    def plan_defaults(self, ledgers: Sequence[Ledger]) -> PlanDefaults:
        if sum(ledger.chats for ledger in ledgers) > sum(ledger.documents for ledger in ledgers):
            return PlanDefaults(defaults.CHAT_STEP_TOKENS, epochs=2)
        return PlanDefaults(defaults.DOCUMENT_STEP_TOKENS, epochs=1)

    def describe_framing(self, manifest: Manifest, tokenizer: Tokenizer) -> list[tuple[str, str]]:
        token_of = tokenizer.hf_tokenizer.convert_ids_to_tokens
        rows = []
        if manifest.ledger.documents:
            start = "their own first token" if manifest.start_id is None else token_of(manifest.start_id)
            rows.append(("Documents", f"begin with {start} and end with {token_of(manifest.end_id)}"))
        rows.append(("Stops on", " ".join(token_of(manifest.stop_ids))))
        return rows

    def write_parquet(self, data: Data, file: Path, row_length: int | None) -> int:
        from padless.tasks.causal.parquet import write_parquet  # Here, because Arrow's Parquet is slow to import.

        return write_parquet(data, file, row_length)


DATA_SPEC = CausalData()
