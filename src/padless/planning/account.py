"""The ledger of a store and of the pieces made from it, as `train` and `eval` report it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from padless.config.options import MaskingOptions
from padless.errors import UserError, warn
from padless.planning.objectives import objective_for
from padless.planning.pieces import Tally
from padless.planning.selection import Selection
from padless.store.manifest import Ledger
from padless.store.shards import Digests
from padless.store.store import Store

PLACES_SHOWN = 3


@dataclass(frozen=True)
class Account:
    store: str
    ledger: Ledger
    tally: Tally
    first_cut: list[str]  # File and line of the first few chats that were cut,
    first_dropped: list[str]  # and dropped.
    lengths: dict[str, int]  # The examples of up to each power of two, by their longest sequence or side.


@dataclass(frozen=True)
class Data:
    store: Store
    selection: Selection
    account: Account


def select(
    store: Store,
    max_length: int,
    masking: MaskingOptions | None = None,
    seed: int = 0,
    *,
    hold_out: float = 0,
    held: bool = False,
) -> Data:
    """`seed` is that of the masks and pairs. Held-out data keeps the usual one, so that all scores can be compared."""
    manifest, masking = store.manifest, masking or MaskingOptions()
    if (
        hold_out
        and hold_out != store.hold_out
        and (store.hold_out or "demonstrations" in store.manifest.key["options"])
    ):
        raise UserError(
            f"{store.folder}: its hold-out was settled when it was made. Prepare it with --hold-out {hold_out}."
        )
    objective = objective_for(
        manifest.task, max_length, manifest.start_id, manifest.end_id, manifest.masks, masking, seed
    )
    selection = Selection(store, objective, hold_out=hold_out, held=held)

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
    )
    if not selection.tally.examples and held:
        raise UserError(f"{store.folder}: none of its records was drawn to be held out. Hold out a larger share.")
    if not selection.tally.examples:
        raise UserError(f"--eval-fraction {hold_out} holds out every example. Lower it, or give more data.")
    if masking.next_sentence:
        check_pairs(selection.tally, store.place(0), "held-out data" if held else "data")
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


def check_pairs(tally: Tally, place: str, what: str = "data") -> None:
    if tally.examples == 1 and tally.pairs:
        raise UserError(
            f"{place}: the {what} is a single document, and --next-sentence draws half of its pairs from two. "
            "Give more: in plain text, a blank line ends a document."
        )
    if tally.pairs > 50 and tally.pairs_exchanged < 0.3 * tally.pairs:
        warn(
            f"{place}: only {tally.pairs_exchanged:,} of the {what}'s {tally.pairs:,} pairs are from two documents, "
            "where half should be. Give more documents."
        )


def counted(counts: Mapping[str, int]) -> Account:
    """A stream's, from its counts by `part/name`."""

    def part(wanted: str) -> dict[str, int]:
        return {name.partition("/")[2]: number for name, number in counts.items() if name.startswith(wanted + "/")}

    tally, stored = Tally(**part("tally")), Counter(part("stored"))
    ledger = Ledger(
        records_read=counts.get("records/read", 0),
        records_kept=tally.examples,
        records_dropped=part("dropped"),
        documents=tally.examples - stored["chats"] - stored["pairs"],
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
            yield data.store.column("digest", block)[data.selection.chosen(data.store.index(block))]

    wanted, counts = np.unique(np.concatenate([*digests(held_out)]), return_counts=True)
    found = np.zeros(len(wanted), bool)
    for block in chain.from_iterable(map(digests, training)):
        places = np.searchsorted(wanted, block) % len(wanted)
        found[places[wanted[places] == block]] = True
    return int(counts[found].sum())
