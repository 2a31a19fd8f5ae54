"""Examples as text, with the trained parts marked."""

import json
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.text import Text

from padless.data.store.store import Store
from padless.reports.terminal import harmless

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BRACKETS = ("⟦", "⟧")  # Where there is no color.


def as_record(store: Store, example: int, most_tokens: int | None = None) -> dict[str, Any]:
    """Return what `show --json` prints of an example: `ids` and `trained`, with a pair's `source_ids` or any `breaks`.

    A labelled one has its `label`, or the `tags` of its trained tokens. Any other numbers are its `extras`.
    Tokens beyond `most_tokens` are only counted, as `omitted`.
    """
    sequences = store.sequences(example)
    *breaks, length = accumulate(len(ids) for ids, _ in sequences)
    ids = np.concatenate([ids for ids, _ in sequences])[:most_tokens]
    trained = np.concatenate([trained for _, trained in sequences])[:most_tokens]
    source_length = int(trained.argmax()) if store.ledger.pairs else 0
    record = {"ids": ids[source_length:].tolist(), "trained": trained[source_length:].view(np.uint8).tolist()}
    if source_length:
        record["source_ids"] = ids[:source_length].tolist()
    if breaks:
        record["breaks"] = breaks
    labels = store.labels(example)
    if labels is not None:
        record["tags" if trained.any() else "label"] = labels
    extras = store.extras(example)
    if extras:
        record["extras"] = extras
    if length > len(ids):
        record["omitted"] = length - len(ids)
    return record


def print_examples(
    terminal: Console,
    store: Store,
    tokenizer: "PreTrainedTokenizerBase",
    examples: Iterable[int],
    longest: int | None = None,
) -> None:
    """Print each sequence under a heading of its own. With `longest`, long ones are abridged, as by `marked`."""
    color = terminal.color_system is not None and not terminal.no_color
    for example in examples:
        sequences = store.sequences(example)
        labels = store.labels(example)
        for number, (ids, trained) in enumerate(sequences, start=1):
            place = store.place(example)
            if len(sequences) > 1:
                place += f", sequence {number} of {len(sequences)}"
            is_tagged = labels is not None and trained.any()
            taught = f"{trained.sum():,} trained"
            if labels is not None and not is_tagged:
                taught = f"label {json.dumps(labels, ensure_ascii=False)}"
            if number == 1:
                taught += "".join(f", {name} {value:g}" for name, value in store.extras(example).items())
            terminal.print(harmless(f"{place}: {len(ids):,} tokens, {taught}"), style="bold")
            if labels and is_tagged:
                terminal.print(tagged(tokenizer, ids, trained, labels[:longest]), end="\n\n")
            else:
                terminal.print(marked(tokenizer, ids, trained, color=color, longest=longest), end="\n\n")


def tagged(
    tokenizer: "PreTrainedTokenizerBase", ids: NDArray[np.integer], trained: NDArray[np.bool_], tags: Sequence[str]
) -> Text:
    """Return the words, as far as `tags` go, each after its tag in brackets."""
    edges = [0, *np.flatnonzero(trained).tolist(), len(ids)]
    before, *words = (str(tokenizer.decode(ids[start:stop].tolist())).strip() for start, stop in pairwise(edges))
    text = Text(harmless(before), "dim")
    for tag, word in zip(tags, words, strict=False):
        text.append((" " if text else "") + harmless(tag).join(BRACKETS), "bold green not dim")
        text.append(harmless(word))
    if len(words) > len(tags):
        text.append(f" [... {len(words) - len(tags):,} words]")
    return text


def marked(
    tokenizer: "PreTrainedTokenizerBase",
    ids: NDArray[np.integer],
    trained: NDArray[np.bool_],
    *,
    color: bool,
    longest: int | None = None,
) -> Text:
    """Return the text of one sequence. A run of over `longest` tokens, all trained or all not, loses its middle."""

    def decoded(start: int, stop: int) -> str:
        stretch = cast(str, tokenizer.decode(ids[start:stop].tolist(), clean_up_tokenization_spaces=False))
        return stretch.rstrip("\ufffd") if stop < len(ids) else stretch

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
        if trained[start] and not color:
            part = part.join(BRACKETS)
        text.append(part, "bold green" if trained[start] else "dim")
    return text
