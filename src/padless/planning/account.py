"""The ledger of a store and of the sequences made from it, as `train` and `eval` report it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NotRequired

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from padless.config import defaults
from padless.data.encoding.encoder import COMPARED
from padless.data.store.index import Integers
from padless.data.store.manifest import Ledger, StoredLedger
from padless.data.store.shards import Digests
from padless.data.store.store import Store
from padless.errors import UserError
from padless.planning.hold_out import HoldOut, Untrained, is_among
from padless.planning.selection import Selection
from padless.planning.sequences import Tally
from padless.planning.splitter import Splitter
from padless.planning.tally_format import tally_from_json, tally_to_json

PLACES_SHOWN = 3


class _StoredAccount(TypedDict):
    store: str
    ledger: StoredLedger
    tally: dict[str, int]
    first_cut: list[str]
    first_dropped: list[str]
    lengths: dict[str, int]
    held_elsewhere: NotRequired[int]


_ACCOUNT_TYPE = TypeAdapter(_StoredAccount)


@dataclass(frozen=True)
class Account:
    store: str
    ledger: Ledger
    tally: Tally
    first_cut: list[str]  # File and line of the first few chats that were cut,
    first_dropped: list[str]  # and dropped.
    lengths: dict[str, int]  # The examples of up to each power of two, by their longest sequence or side.
    held_elsewhere: int = 0  # The examples that are not trained, because another source holds them out.

    def to_json(self) -> dict[str, Any]:
        return {
            "store": self.store,
            "ledger": self.ledger.to_json(),
            "tally": tally_to_json(self.tally),
            "first_cut": self.first_cut,
            "first_dropped": self.first_dropped,
            "lengths": self.lengths,
            "held_elsewhere": self.held_elsewhere,
        }

    @staticmethod
    def from_json(content: Mapping[str, Any]) -> "Account":
        """Return the account that `to_json` wrote, in any version. Anything else raises `ValueError`."""
        stored = _ACCOUNT_TYPE.validate_python(content)
        return Account(
            store=stored["store"],
            ledger=Ledger.from_json(stored["ledger"]),
            tally=tally_from_json(stored["tally"]),
            first_cut=stored["first_cut"],
            first_dropped=stored["first_dropped"],
            lengths=stored["lengths"],
            held_elsewhere=stored.get("held_elsewhere", 0),
        )


@dataclass(frozen=True)
class Data:
    store: Store
    selection: Selection
    account: Account


def max_length_for(stores: Sequence[Store], given: int | None, positions: int | None, usual: int) -> int:
    """Return the given limit, or else the task's `usual` one, raised to the longest chat that `positions` allow."""
    usual = defaults.max_length(given, positions, usual)
    if given is not None or usual == positions:
        return usual
    longest = max(usual, *(store.longest_whole() for store in stores))
    return min(longest, positions or longest)


def select(
    store: Store,
    splitter: Splitter,
    *,
    hold_out: float = 0,
    held: bool = False,
    untrained: Untrained | None = None,
) -> Data:
    """Return the sequences of all but the share `hold_out` of the store or, if `held`, of that share alone.

    `untrained` is what other sources hold out.
    """
    split = HoldOut(store, hold_out)
    left_out: dict[int, int] = {}  # By block.

    def choose(block: int) -> NDArray[np.bool_]:
        chosen = split.held(block) == held
        if untrained:
            is_left_out = chosen & untrained.covers(store, block)
            left_out[block] = int(is_left_out.sum())
            chosen &= ~is_left_out
        return chosen

    selection = Selection(store, splitter, choose)

    def first_places(examples_by_block: Iterable[Integers]) -> list[str]:
        examples = islice(chain.from_iterable(examples_by_block), PLACES_SHOWN)
        return [store.place(int(example)) for example in examples]

    tallies = list(enumerate(selection.tallies))
    account = Account(
        store=str(store.folder),
        ledger=store.ledger,
        tally=selection.tally,
        first_cut=first_places(selection.block(n).cut for n, tally in tallies if tally.examples_cut),
        first_dropped=first_places(selection.block(n).dropped for n, tally in tallies if tally.examples_dropped),
        lengths=_rising(selection.lengths),
        held_elsewhere=sum(left_out.values()),
    )
    max_length = splitter.settings.max_length
    _check_examples(store, account, split.share, held=held)
    _check_demonstrations(store, selection.tally, max_length)
    splitter.check(selection.tally, store.place(0), "held-out data" if held else "data")
    _check_targets(account, max_length, held=held)
    return Data(store, selection, account)


def _check_examples(store: Store, account: Account, share: float, *, held: bool) -> None:
    """Refuse a side of the hold-out that has no example."""
    if account.tally.examples:
        return
    if held:
        raise UserError(f"{store.folder}: none of its records was drawn to be held out. Hold out a larger share.")
    if account.held_elsewhere:
        raise UserError("another source holds out all that this one would train. Give --eval-data instead.")
    raise UserError(
        f"{store.place(0)}: a share of {share:g}, with all copies, holds out every example. "
        "Lower --eval-fraction or --hold-out, or give more distinct records. Logged calls that open alike count as one."
    )


def _check_targets(account: Account, max_length: int, *, held: bool) -> None:
    """Refuse a limit that leaves no target."""
    if account.tally.targets:
        return
    place = account.first_dropped[0]
    if not account.ledger.chats or COMPARED in account.ledger.notes:
        raise UserError(
            f"{place}: every record has over {max_length} tokens, and none can be split. Raise --max-length."
        )
    chats = "held-out chats" if held else "chats"
    raise UserError(
        f"{place}: no target is left, because in none of the {account.tally.examples} "
        f"{chats} does the first answer end within {max_length} tokens. Raise --max-length."
    )


def _check_demonstrations(store: Store, tally: Tally, max_length: int) -> None:
    """Refuse a store in which they may be what pushes a query past the limit. Runs on format 1 go on as they began."""
    options = store.manifest.key["options"]
    overlong = tally.examples_cut + tally.examples_dropped
    is_fitted = options.get("demonstrations_within", math.inf) <= max_length
    if overlong and "demonstrations" in options and not is_fitted and store.manifest.format > 1:
        raise UserError(
            f"{store.folder}: with their demonstrations, {overlong:,} of its examples have over {max_length} tokens, "
            f"and would lose their query. Prepare it with --demonstrations-within {max_length}."
        )


def counted(counts: Mapping[str, int]) -> Account:
    """Return a stream's account, from its counts by `part/name`."""

    def part(wanted: str) -> dict[str, int]:
        return {name.partition("/")[2]: number for name, number in counts.items() if name.startswith(wanted + "/")}

    tally = tally_from_json(part("tally"))
    stored = Counter(part("stored"))
    ledger = Ledger(
        records_read=counts.get("records/read", 0),
        records_kept=tally.examples,
        records_dropped=part("dropped"),
        documents=tally.examples - stored["chats"] - stored["pairs"] - stored["groups"],
        pairs=stored["pairs"],
        chats=stored["chats"],
        sequences=tally.examples + stored["breaks"],
        tokens=tally.tokens_stored,
        targets=stored["targets"],
        unknown_tokens=stored["unknown"],
        unknown_share=stored["unknown"] / max(1, tally.tokens_stored),
        formats={},
        shapes=part("shapes"),
        unused_fields=list(part("unused")),
        notes={note: number for note, number in part("notes").items() if number},
    )
    return Account(
        store="", ledger=ledger, tally=tally, first_cut=[], first_dropped=[], lengths=_rising(part("lengths"))
    )


def _rising(lengths: Mapping[str, int]) -> dict[str, int]:
    return {limit: lengths[limit] for limit in sorted(lengths, key=int)}


def overlap(held_out: Data, training: Iterable[Data]) -> int:
    """Return how many held-out examples are, token for token, among the training examples."""

    def digests(data: Data) -> Iterator[Digests]:
        for block in range(data.store.blocks):
            yield data.store.column("digest", block)[data.selection.chosen(block)]

    wanted, counts = np.unique(np.concatenate([*digests(held_out)]), return_counts=True)
    is_trained = np.zeros(len(wanted), bool)
    for block in chain.from_iterable(map(digests, training)):
        is_trained[np.searchsorted(wanted, block[is_among(block, wanted)])] = True
    return int(counts[is_trained].sum())
