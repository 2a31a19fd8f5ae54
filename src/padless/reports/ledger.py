"""What became of the records and tokens."""

import json
from pathlib import Path

from padless.data.encoding.encoder import PLAIN_CHATS, TYPED_CONTROLS
from padless.data.encoding.ready import FOREIGN_START, OWN_MASKS
from padless.data.encoding.template import PLAIN_FORMAT
from padless.data.encoding.turns import ADDED_REASONING, LOST_REASONING
from padless.data.readers.read import JSON_AS_TEXT
from padless.data.readers.tables import JOINED
from padless.data.readers.text import LOOKS_LIKE
from padless.data.store.manifest import DROPPED, Ledger
from padless.planning.account import Account
from padless.reports.terminal import Rows, count

_UNFIT = {"pair": "a side does not fit", "chat": "no answer ends", "record": "they cannot be split, and do not fit"}
_HINTS = {
    TYPED_CONTROLS: "--parse-control-tokens reads them as tokens",
    PLAIN_CHATS: f"{PLAIN_FORMAT}; it is saved with the model, and --chat-template gives another",
    ADDED_REASONING: "--ignore-fields with the reasoning's name leaves them out",
    LOST_REASONING: "--template-args turns it on, by a name such as enable_thinking=true",
    OWN_MASKS: "the flags for masks do not touch them",
    FOREIGN_START: "check that --tokenizer is the one that made them",
    JOINED: "if they are rows, pass --literal-quotes",
    JSON_AS_TEXT: "--format json reads them as records",
    **{note: f"each was read as one document; see --text-unit {unit}" for unit, note in LOOKS_LIKE.items()},
}


def store_rows(ledger: Ledger, folder: str, label: str = "Records") -> Rows:
    dropped = sum(ledger.records_dropped.values())
    records = f"{ledger.records_read:,} read = {ledger.records_kept:,} kept + {dropped:,} dropped"
    if dropped:
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in ledger.records_dropped.items())
        records += f" ({reasons}; listed in {Path(folder, DROPPED) if folder else 'run.json'})"
    shapes = ", ".join(f"{number:,} of the shape {shape}" for shape, number in ledger.shapes.items())
    if ledger.formats:
        shapes += "; from " + ", ".join(count(number, f"{kind} file") for kind, number in ledger.formats.items())
    if ledger.unused_fields:
        shapes += "; fields not used: " + ", ".join(
            json.dumps(n[:40], ensure_ascii=False) for n in ledger.unused_fields
        )
    groups = ledger.records_kept - ledger.documents - ledger.chats - ledger.pairs
    kinds = ((ledger.documents, "document"), (ledger.chats, "chat"), (ledger.pairs, "pair"), (groups, "example"))
    examples = " and ".join(count(number, noun) for number, noun in kinds if number)
    if ledger.sequences > ledger.records_kept:
        examples += f" in {ledger.sequences:,} sequences"
    unknown = f"{ledger.unknown_tokens:,} unknown" + f", {ledger.unknown_share:.2%}" * bool(ledger.unknown_tokens)
    tokens = f"{examples}, {count(ledger.tokens, 'token')} ({unknown}), {count(ledger.targets, 'target')}"
    notes = [
        f"{note}: {number:,}" + f" ({_HINTS.get(note)})" * (note in _HINTS) for note, number in ledger.notes.items()
    ]
    if ledger.repeats:
        tokens += f"; {ledger.repeats:,} equal an earlier one"
    return [(label, records), ("", shapes), ("", tokens), *(("Note", note) for note in notes)]


def sequence_rows(account: Account, label: str) -> Rows:
    tally = account.tally
    tokens = (
        f"{tally.tokens_stored:,} tokens stored + {tally.tokens_added:,} added = {tally.tokens_planned:,} planned "
        f"+ {tally.tokens_cut:,} cut + {tally.tokens_dropped:,} dropped"
    )
    rows = [
        (
            label,
            f"{count(tally.examples, 'example')} as {count(tally.sequences, 'sequence')}, {count(tally.targets, 'target')}",
        ),
        ("", tokens),
    ]
    if tally.pairs:
        rows.append(
            (
                "",
                f"{count(tally.pairs, 'pair')}, of which {tally.pairs_exchanged / tally.pairs:.0%} are from two "
                "documents",
            )
        )
    if account.held_elsewhere:
        rows.append(("", f"{count(account.held_elsewhere, 'example')} left out, as another source holds out the same"))
    if tally.documents_split:
        rows.append(("", f"{count(tally.documents_split, 'document')} split, with no token lost"))
    noun = "pair" if account.ledger.pairs else "chat" if account.ledger.chats else "record"
    for number, fate, places in (
        (tally.examples_cut, "cut to the answers that fit within --max-length", account.first_cut),
        (tally.examples_dropped, f"dropped, as {_UNFIT[noun]} within --max-length", account.first_dropped),
    ):
        if number:
            more = ", ..." if number > len(places) else ""
            rows.append(("", f"{count(number, noun)} {fate}" + f": {', '.join(places)}{more}" * bool(places)))
    return rows
