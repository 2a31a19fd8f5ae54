"""Examples as text, with the trained parts marked."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from numpy.typing import NDArray
from rich.console import Console
from rich.text import Text

from padless.reports.terminal import harmless
from padless.store.store import Store

BRACKETS = ("⟦", "⟧")  # Where there is no colour.


def as_record(store: Store, ids: NDArray[Any], trained: NDArray[Any]) -> dict[str, list[int]]:
    first = int(trained.argmax()) if store.ledger.pairs else 0
    source = {"source_ids": ids[:first].tolist()} if first else {}
    return {"ids": ids[first:].tolist(), "trained": trained[first:].astype(int).tolist(), **source}


def print_examples(
    terminal: Console, store: Store, tokenizer: Any, examples: Iterable[int], longest: int | None = None
) -> None:
    colour = terminal.color_system is not None and not terminal.no_color
    for example in examples:
        ids, trained = store.example(example)
        terminal.print(
            harmless(f"{store.place(example)}: {len(ids):,} tokens, {trained.sum():,} trained"), style="bold"
        )
        terminal.print(marked(tokenizer, ids.tolist(), trained.tolist(), colour=colour, longest=longest), end="\n\n")


def marked(tokenizer: Any, ids: list[int], trained: list[bool], *, colour: bool, longest: int | None = None) -> Text:
    """A stretch of more than `longest` characters loses its middle."""
    text, done, start = Text(), "", 0
    for is_trained, run in groupby(trained):
        start += len(list(run))
        # Decoded from the beginning, because a run alone may lose its first space or begin inside a character.
        so_far = tokenizer.decode(ids[:start], clean_up_tokenization_spaces=False)
        so_far = so_far.rstrip("\ufffd") if start < len(ids) else so_far
        part, done = harmless(so_far[len(done) :]), so_far
        if longest and len(part) > longest:
            part = f"{part[: longest // 2]} [... {len(part) - longest:,} characters ...] {part[-longest // 2 :]}"
        text.append(part.join(BRACKETS) if is_trained and not colour else part, "bold green" if is_trained else "dim")
    return text
