"""Pairs of a chosen and a rejected answer, as preference tuning and reward models read them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from padless.config.defaults import STEPS_ON_SMALL_DATA, PlanDefaults
from padless.config.options import DataOptions
from padless.data.encoding.ready import NO_LABEL
from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.data.store.index import StoredSequences
from padless.data.store.manifest import Ledger
from padless.data.store.store import Store
from padless.errors import UserError
from padless.planning.data_spec import TextSpec
from padless.planning.groups import GroupSplitter
from padless.planning.host_batch import HostBatch, Readable
from padless.planning.sequences import Sequences
from padless.planning.splitter import SplitSettings, Splitter
from padless.tasks.preference.encoder import PairEncoder, framed_if_encoder

LEAST_STEP_PAIRS = 8
MOST_STEP_PAIRS = 64
_UNPAIRED = "is one answer with a label, and this loss compares two. Give --task preference --loss kto."


@dataclass(frozen=True)
class PairSplitter(GroupSplitter):
    """In a micro-batch the even sequences are the chosen ones, and each is followed by its rejected one."""

    extras: tuple[str, ...] = ("margin",)

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        assert sequences.group_sizes is not None
        for example in sequences.examples[sequences.group_sizes != 2].tolist():
            raise UserError(f"{store.place(example)}: {_UNPAIRED}")
        host = super().read(store, sequences)
        if (self.settings.vocabulary or {}).get("first_type_between") is None:
            return host
        is_answer = np.roll(host.labels != NO_LABEL, 1)  # A label lies at the token before its own.
        return replace(host, token_type_ids=is_answer.astype(np.int64))


@dataclass(frozen=True)
class PairData(TextSpec):
    name = "preference"
    flags = ("--chat-template", "--template-args", "--plain-prompts", "--document-end", "--group-by-prefix")
    max_length = 1024

    def rules(self, tokenizer: Tokenizer, document_end: str | None = None) -> Rules:
        return framed_if_encoder(tokenizer.rules(document_end), tokenizer)

    def encoder(self, rules: Rules, options: DataOptions) -> PairEncoder:
        return PairEncoder(rules, options)

    def splitter(self, settings: SplitSettings) -> Splitter:
        return PairSplitter(settings)

    def store_splitter(self, store: Store, max_length: int, seed: int = 0) -> Splitter:
        splitter = super().store_splitter(store, max_length, seed)
        if isinstance(splitter, PairSplitter) and store.ledger.sequences < 2 * len(store):
            raise UserError(f"{store.place(_first_unpaired(store))}: {_UNPAIRED}")
        return splitter

    def plan_defaults(self, ledgers: Sequence[Ledger]) -> PlanDefaults:
        """Small data gets smaller steps. The loss is a mean over pairs, so a step is measured in those."""
        fitted = sum(ledger.records_kept for ledger in ledgers) // STEPS_ON_SMALL_DATA
        return PlanDefaults(epochs=1, step_examples=min(MOST_STEP_PAIRS, max(LEAST_STEP_PAIRS, fitted)))


def _first_unpaired(store: Store) -> int:
    indices = map(store.index, range(store.blocks))
    unpaired = (index.first + np.flatnonzero(np.bincount(StoredSequences.of(index).owners) == 1) for index in indices)
    return int(next(examples[0] for examples in unpaired if len(examples)))
