"""What became of the records and tokens."""

from pathlib import Path

from padless.encoding.encoder import TYPED_CONTROLS
from padless.encoding.tokenizer import Tokenizer
from padless.planning.account import Account
from padless.reports.terminal import count
from padless.store.manifest import DROPPED, Ledger, Manifest

Rows = list[tuple[str, str]]


def store_rows(ledger: Ledger, folder: str, label: str = "Records") -> Rows:
    dropped = sum(ledger.records_dropped.values())
    records = f"{ledger.records_read:,} read = {ledger.records_kept:,} kept + {dropped:,} dropped"
    if dropped:
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in ledger.records_dropped.items())
        records += f" ({reasons}; listed in {Path(folder, DROPPED)})"
    kinds = ((ledger.documents, "document"), (ledger.chats, "chat"))
    examples = " and ".join(count(number, noun) for number, noun in kinds if number)
    rows = [(label, records), ("", f"{examples}, {count(ledger.tokens, 'token')}, {count(ledger.targets, 'target')}")]
    for note, number in ledger.notes.items():
        hint = " (--parse-control-tokens reads them as tokens)" if note == TYPED_CONTROLS else ""
        rows.append(("Note", f"{note}: {number:,}{hint}"))
    return rows


def piece_rows(account: Account, label: str) -> Rows:
    tally = account.tally
    tokens = (
        f"{tally.tokens_stored:,} tokens stored + {tally.tokens_added:,} added = {tally.tokens_planned:,} planned "
        f"+ {tally.tokens_cut:,} cut + {tally.tokens_dropped:,} dropped"
    )
    rows = [
        (
            label,
            f"{count(tally.examples, 'example')} as {count(tally.pieces, 'piece')}, {count(tally.targets, 'target')}",
        ),
        ("", tokens),
    ]
    if tally.documents_split:
        rows.append(("", f"{count(tally.documents_split, 'document')} split, with no token lost"))
    for number, fate, places in (
        (tally.chats_cut, "cut after the last answer that fits", account.first_cut),
        (tally.chats_dropped, "dropped, as no answer ends within --max-length", account.first_dropped),
    ):
        if number:
            more = ", ..." if number > len(places) else ""
            rows.append(("", f"{count(number, 'chat')} {fate}: {', '.join(places)}{more}"))
    return rows


def token_rows(manifest: Manifest, tokenizer: Tokenizer) -> Rows:
    name = tokenizer.stock.convert_ids_to_tokens
    start = "their own first token" if manifest.start_id is None else name(manifest.start_id)
    framing = [("Documents", f"begin with {start} and end with {name(manifest.end_id)}")]
    return [*framing * bool(manifest.ledger.documents), ("Stops on", " ".join(name(manifest.stop_ids)))]
