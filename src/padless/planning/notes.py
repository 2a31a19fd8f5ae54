"""What the command's ledger shows as lost, as warnings for callers from Python."""

from pathlib import Path

from padless.data.store.manifest import DROPPED, Ledger
from padless.errors import warn
from padless.planning.account import Account

CUT_GROUPS = (
    "some groups of sequences that belong together are too large for a step, and are cut into several. Nothing is "
    "lost, but each part computes their common prefix again. Raise the size of a step to keep them whole."
)


def dropped_records(ledger: Ledger, store: str) -> dict[str, str]:
    """Return a sentence for each reason for which records were dropped. A stream has no `store`."""
    listing = f" They are listed in {Path(store, DROPPED)}." if store else ""
    return {
        reason: f"{number:,} of {ledger.records_read:,} records are dropped: {reason}.{listing}"
        for reason, number in ledger.records_dropped.items()
    }


def lost_data(account: Account) -> dict[str, str]:
    """Return a sentence for each way in which data is lost, by a name for that way."""
    tally = account.tally
    sentences = dropped_records(account.ledger, account.store)
    for fate, examples, tokens, places in (
        ("cut", tally.examples_cut, tally.tokens_cut, account.first_cut),
        ("dropped", tally.examples_dropped, tally.tokens_dropped, account.first_dropped),
    ):
        if examples:
            first = f", such as {places[0]}" if places else ""
            sentences[fate] = (
                f"{examples:,} of {tally.examples:,} examples are {fate} to fit max_length{first}. That loses "
                f"{tokens:,} tokens, {tokens / tally.tokens_stored:.0%} of all. Raise max_length to keep them."
            )
    if account.held_elsewhere:
        sentences["held"] = f"{account.held_elsewhere:,} examples are left out, as another source holds out the same."
    return sentences


class Notes:
    """Warns of an account's losses and notes. A stream's account grows, so each kind is told when it first shows."""

    def __init__(self) -> None:
        self._told: dict[str, str] = {}

    def tell(self, account: Account, *, is_whole: bool) -> None:
        """Once the account `is_whole`, figures that have changed are told again."""
        sentences = lost_data(account) | {note: f"{note}: {number:,}" for note, number in account.ledger.notes.items()}
        for kind, sentence in sentences.items():
            if kind not in self._told or (is_whole and self._told[kind] != sentence):
                warn(sentence if is_whole else f"so far, {sentence}")
                self._told[kind] = sentence

    def tell_of_cut_groups(self, cut: int) -> None:
        if cut and "groups" not in self._told:
            self._told["groups"] = CUT_GROUPS
            warn(CUT_GROUPS)
