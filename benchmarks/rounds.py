"""Repeated measurements: the order in which contenders run, and how their figures are shown."""

from collections.abc import Iterable, Sequence
from statistics import median


def turns(contenders: Iterable, rounds: int) -> list[list]:
    """Each round's order. Every second one is reversed, so that a drift in the machine's speed favours nobody."""
    order = list(contenders)
    return [order[::-1] if number % 2 else order for number in range(rounds)]


def spread(figures: Sequence[float], form: str) -> str:
    """The median, and the range in brackets."""
    return f"{median(figures):{form}} ({min(figures):{form}} to {max(figures):{form}})"


def markdown_table(rows: Sequence[dict[str, str]]) -> str:
    """Return the table whose titles are the rows' keys."""
    lines = [f"| {' | '.join(cells)} |" for cells in (rows[0].keys(), *(row.values() for row in rows))]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    return "\n".join(lines)
