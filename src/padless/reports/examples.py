"""Examples as text, with the trained parts marked."""

from itertools import groupby
from typing import Any

from rich.text import Text

from padless.reports.terminal import harmless

BRACKETS = ("⟦", "⟧")  # Where there is no colour.


def marked(tokenizer: Any, ids: list[int], trained: list[bool], *, colour: bool) -> Text:
    text, done, start = Text(), "", 0
    for is_trained, run in groupby(trained):
        start += len(list(run))
        # Decoded from the beginning, because a run alone may lose its first space or begin inside a character.
        so_far = tokenizer.decode(ids[:start], clean_up_tokenization_spaces=False)
        so_far = so_far.rstrip("\ufffd") if start < len(ids) else so_far
        part, done = harmless(so_far[len(done) :]), so_far
        text.append(part.join(BRACKETS) if is_trained and not colour else part, "bold green" if is_trained else "dim")
    return text
