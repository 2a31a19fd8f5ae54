"""Examples as text, with the trained parts marked."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.text import Text

from padless.data.store.store import Store
from padless.reports.terminal import harmless

BRACKETS = ("⟦", "⟧")  # Where there is no colour.


def as_record(store: Store, example: int, most_tokens: int | None = None) -> dict[str, Any]:
    """What `show --json` prints of it: `ids` and `trained`, with a pair's `source_ids` or any `breaks`.

    Tokens beyond `most_tokens` are only counted, as `omitted`.
    """
    sequences = store.sequences(example)
    *breaks, length = accumulate(len(ids) for ids, _ in sequences)
    ids, trained = (np.concatenate(column)[:most_tokens] for column in zip(*sequences, strict=True))
    first = int(trained.argmax()) if store.ledger.pairs else 0
    record = {"ids": ids[first:].tolist(), "trained": trained[first:].view(np.uint8).tolist()}
    if first:
        record["source_ids"] = ids[:first].tolist()
    if breaks:
        record["breaks"] = breaks
    if length > len(ids):
        record["omitted"] = length - len(ids)
    return record


def print_examples(
    terminal: Console, store: Store, tokenizer: Any, examples: Iterable[int], longest: int | None = None
) -> None:
    """Each sequence under a heading of its own. With `longest`, long ones are abridged, as `marked` does it."""
    colour = terminal.color_system is not None and not terminal.no_color
    for example in examples:
        sequences = store.sequences(example)
        for number, (ids, trained) in enumerate(sequences, start=1):
            place = store.place(example)
            if len(sequences) > 1:
                place += f", sequence {number} of {len(sequences)}"
            terminal.print(harmless(f"{place}: {len(ids):,} tokens, {trained.sum():,} trained"), style="bold")
            terminal.print(marked(tokenizer, ids, trained, colour=colour, longest=longest), end="\n\n")


def marked(
    tokenizer: Any, ids: NDArray[np.integer], trained: NDArray[np.bool_], *, colour: bool, longest: int | None = None
) -> Text:
    """The text of one sequence. A run of more than `longest` tokens, all trained or all not, loses its middle."""

    def decoded(start: int, stop: int) -> str:
        found = tokenizer.decode(ids[start:stop].tolist(), clean_up_tokenization_spaces=False)
        return found.rstrip("\ufffd") if stop < len(ids) else found

    text = Text()
    context = 0  # A run alone may lose its first space or begin inside a character, so it is decoded after the last.
    changes = 1 + np.flatnonzero(trained[1:] != trained[:-1])
    for start, stop in pairwise([0, *changes.tolist(), len(ids)]):
        before = len(decoded(context, start))
        if longest and stop - start > longest:
            half = longest // 2
            head = decoded(context, start + half)[before:]
            context = stop - half
            part = f"{head} [... {stop - start - 2 * half:,} tokens ...] {decoded(context, stop)}"
        else:
            part = decoded(context, stop)[before:]
            context = start
        part = harmless(part)
        if trained[start] and not colour:
            part = part.join(BRACKETS)
        text.append(part, "bold green" if trained[start] else "dim")
    return text
