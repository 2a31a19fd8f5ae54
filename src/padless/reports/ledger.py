"""What became of the records and tokens."""

import json
from pathlib import Path

from padless.data.encoding.encoder import COMPARED, LABELLED_CHATS, PLAIN_CHATS, TYPED_CONTROLS
from padless.data.encoding.ready import FOREIGN_START, OWN_MASKS
from padless.data.encoding.template import PLAIN_FORMAT
from padless.data.encoding.turns import ADDED_REASONING, LOST_REASONING
from padless.data.readers.read import JSON_AS_TEXT
from padless.data.readers.record import tidy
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
    """Return what was read, kept and dropped in making a store. `folder` is empty for a stream."""
    rows = [(label, _describe_records(ledger, folder)), ("", _describe_shapes(ledger)), ("", _describe_tokens(ledger))]
    for note, number in ledger.notes.items():
        hint = f" ({_HINTS[note]})" if note in _HINTS else ""
        rows.append(("Note", f"{note}: {number:,}{hint}"))
    if ledger.documents and "label" in map(tidy, ledger.unused_fields):
        rows.append(("Note", 'to train on "label", and not on the text itself, give --task classification'))
    return rows


def _describe_records(ledger: Ledger, folder: str) -> str:
    dropped = sum(ledger.records_dropped.values())
    text = f"{ledger.records_read:,} read = {ledger.records_kept:,} kept + {dropped:,} dropped"
    if dropped:
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in ledger.records_dropped.items())
        text += f" ({reasons}; listed in {Path(folder, DROPPED) if folder else 'run.json'})"
    return text


def _describe_shapes(ledger: Ledger) -> str:
    text = ", ".join(f"{number:,} of the shape {shape}" for shape, number in ledger.shapes.items())
    if ledger.formats:
        text += "; from " + ", ".join(count(number, f"{kind} file") for kind, number in ledger.formats.items())
    if ledger.unused_fields:
        fields = [json.dumps(field[:40], ensure_ascii=False) for field in ledger.unused_fields]
        text += "; fields not used: " + ", ".join(fields)
    return text


def _describe_tokens(ledger: Ledger) -> str:
    kinds = {"document": ledger.documents, "chat": ledger.chats, "pair": ledger.pairs}
    kinds["example"] = ledger.records_kept - sum(kinds.values())
    examples = " and ".join(count(number, noun) for noun, number in kinds.items() if number)
    if ledger.sequences > ledger.records_kept:
        examples += f" in {ledger.sequences:,} sequences"
    unknown = f"{ledger.unknown_tokens:,} unknown"
    if ledger.unknown_tokens:
        unknown += f", {ledger.unknown_share:.2%}"
    text = f"{examples}, {count(ledger.tokens, 'token')} ({unknown}), {count(ledger.targets, 'target')}"
    if ledger.repeats:
        text += f"; {ledger.repeats:,} equal an earlier one"
    return text


def sequence_rows(account: Account, label: str) -> Rows:
    """Return what became of a store's examples when they were split into sequences."""
    tally = account.tally
    sequences = f"{count(tally.examples, 'example')} as {count(tally.sequences, 'sequence')}"
    if COMPARED in account.ledger.notes and tally.sequences <= tally.examples - tally.examples_dropped:
        sequences = f"{tally.sequences:,} of {count(tally.examples, 'pair')}"  # The plan counts both sides as one.
    lines = [
        f"{tally.tokens_stored:,} tokens stored + {tally.tokens_added:,} added = {tally.tokens_planned:,} planned "
        f"+ {tally.tokens_cut:,} cut + {tally.tokens_dropped:,} dropped"
    ]
    if tally.pairs:
        exchanged = tally.pairs_exchanged / tally.pairs
        lines.append(f"{count(tally.pairs, 'pair')}, of which {exchanged:.0%} are from two documents")
    if account.held_elsewhere:
        lines.append(f"{count(account.held_elsewhere, 'example')} left out, as another source holds out the same")
    if tally.documents_split:
        split = count(tally.documents_split, "document" if account.ledger.documents else "record")
        lines.append(f"{split} split, with no token lost")
    noun = noun_of(account.ledger)
    if tally.examples_cut:
        has_answers = noun == "chat" and LABELLED_CHATS not in account.ledger.notes
        how = "to the answers that fit" if has_answers else "to fit"
        text = f"{count(tally.examples_cut, noun)} cut {how} within --max-length"
        lines.append(text + _first_places(account.first_cut, tally.examples_cut))
    if tally.examples_dropped:
        text = f"{count(tally.examples_dropped, noun)} dropped, as {_UNFIT[noun]} within --max-length"
        lines.append(text + _first_places(account.first_dropped, tally.examples_dropped))
    return [(label, f"{sequences}, {count(tally.targets, 'target')}"), *(("", line) for line in lines)]


def noun_of(ledger: Ledger) -> str:
    if ledger.pairs or COMPARED in ledger.notes:
        return "pair"
    return "chat" if ledger.chats else "record"


def _first_places(places: list[str], total: int) -> str:
    if not places:
        return ""
    more = ", ..." if total > len(places) else ""
    return f": {', '.join(places)}{more}"
