"""The ledger of a store and of the sequences made from it, as `train` and `eval` report it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from padless.config import defaults
from padless.data.store.manifest import Ledger
from padless.data.store.shards import Digests
from padless.data.store.store import Store
from padless.errors import UserError
from padless.planning.hold_out import HoldOut, Untrained, is_among
from padless.planning.selection import Selection
from padless.planning.sequences import Tally
from padless.planning.splitter import Splitter
from padless.planning.tally_format import tally_from_json, tally_to_json

PLACES_SHOWN = 3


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
            "ledger": asdict(self.ledger),
            "tally": tally_to_json(self.tally),
            "first_cut": self.first_cut,
            "first_dropped": self.first_dropped,
            "lengths": self.lengths,
            "held_elsewhere": self.held_elsewhere,
        }

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Account":
        return Account(
            store=stored["store"],
            ledger=TypeAdapter(Ledger).validate_python(stored["ledger"]),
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
    """The given limit, or else the task's `usual` one, raised to hold the longest chat as far as `positions` allow."""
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
    """The sequences of all but the share `hold_out` of the store or, if `held`, of that share alone.


    `untrained` is what other sources hold out.
    """
    manifest = store.manifest
    max_length = splitter.settings.max_length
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

    def places(fate: str) -> list[str]:
        blocks = (n for n, tally in enumerate(selection.tallies) if getattr(tally, f"examples_{fate}"))
        examples = chain.from_iterable(getattr(selection.block(block), fate) for block in blocks)
        return [store.place(int(example)) for example in islice(examples, PLACES_SHOWN)]

    account = Account(
        str(store.folder),
        store.manifest.ledger,
        selection.tally,
        places("cut"),
        places("dropped"),
        _rising(selection.lengths),
        sum(left_out.values()),
    )
    if not selection.tally.examples and held:
        raise UserError(f"{store.folder}: none of its records was drawn to be held out. Hold out a larger share.")
    if not selection.tally.examples and account.held_elsewhere:
        raise UserError("another source holds out all that this one would train. Give --eval-data instead.")
    if not selection.tally.examples:
        raise UserError(
            f"{store.place(0)}: a share of {split.share:g}, with all copies, holds out every example. "
            "Lower --eval-fraction or --hold-out, or give more distinct records."
        )
    _check_demonstrations(store, selection.tally, max_length)
    splitter.check(selection.tally, store.place(0), "held-out data" if held else "data")
    if not selection.tally.targets and not manifest.ledger.chats:
        raise UserError(
            f"{account.first_dropped[0]}: every record has over {max_length} tokens, and none can be split. "
            "Raise --max-length."
        )
    if not selection.tally.targets:
        raise UserError(
            f"{account.first_dropped[0]}: no target is left, because in none of the {selection.tally.examples} "
            f"{'held-out ' * held}chats does the first answer end within {max_length} tokens. Raise --max-length."
        )
    return Data(store, selection, account)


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
    """A stream's, from its counts by `part/name`."""

    def part(wanted: str) -> dict[str, int]:
        return {name.partition("/")[2]: number for name, number in counts.items() if name.startswith(wanted + "/")}

    tally, stored = tally_from_json(part("tally")), Counter(part("stored"))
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
    return Account("", ledger, tally, [], [], _rising(part("lengths")))


def _rising(lengths: Mapping[str, int]) -> dict[str, int]:
    return {limit: lengths[limit] for limit in sorted(lengths, key=int)}


def overlap(held_out: Data, training: Iterable[Data]) -> int:
    """How many held-out examples are, token for token, among the training examples."""

    def digests(data: Data) -> Iterator[Digests]:
        for block in range(data.store.blocks):
            yield data.store.column("digest", block)[data.selection.chosen(block)]

    wanted, counts = np.unique(np.concatenate([*digests(held_out)]), return_counts=True)
    found = np.zeros(len(wanted), bool)
    for block in chain.from_iterable(map(digests, training)):
        found[np.searchsorted(wanted, block[is_among(block, wanted)])] = True
    return int(counts[found].sum())
