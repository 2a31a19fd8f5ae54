"""What `inspect` shows beside the ledger."""

import math

from padless.planning.costs import Costs
from padless.planning.savings import WORTH_GROUPING, Savings
from padless.reports.terminal import Rows

BAR = 30


def length_bins(lengths: dict[str, int]) -> list[tuple[str, int]]:
    """Return a label and a count for each power of two from the shortest example's to the longest's."""
    powers = [int(limit).bit_length() - 1 for limit in lengths]
    limits = [2**power for power in range(min(powers), max(powers) + 1)]
    return [(f"{limit // 2 + 1:,} to {limit:,}", lengths.get(str(limit), 0)) for limit in limits]


def length_rows(lengths: dict[str, int], *, of_pairs: bool) -> Rows:
    """Return a histogram of the examples' lengths."""
    bins = length_bins(lengths)
    total = sum(lengths.values())
    label_width = len(bins[-1][0])
    digits = len(f"{total:,}")
    measure = "their longer side" if of_pairs else "their tokens"
    rows = [("Lengths", f"examples by {measure}, and the share so far")]
    so_far = 0
    for label, number in bins:
        so_far += number
        bar = "#" * math.ceil(BAR * number / max(lengths.values()))
        rows.append(("", f"{label:>{label_width}}  {bar:<{BAR}} {number:>{digits},} {so_far / total:>6.1%}"))
    return rows


def cost_rows(costs: Costs, max_length: int, *, may_share: bool) -> Rows:
    """Return the tokens that a run takes with each way of batching."""
    ways = {
        f"padded to the limit of {max_length:,}": costs.padded_to_limit,
        f"padded to the longest of {costs.batch}": costs.padding,
        f"length-grouped batches of {costs.batch}": costs.length_grouping,
        "padless": costs.padless,
    }
    width = max(map(len, ways))
    digits = len(f"{max(ways.values()):,}")
    heading = "tokens that go through the model in this run"
    if may_share:
        heading += " with no prefix shared"
    if costs.is_estimate:
        heading += ", estimated from its first steps"
    rows = [("Cost", heading)]
    for way, tokens in ways.items():
        ratio = tokens / costs.padless
        padding = 1 - costs.padless / tokens
        rows.append(("", f"{way:<{width}}  {tokens:>{digits},}  {ratio:>6.2f}x  {padding:>4.0%} padding"))
    return rows


def prefix_rows(savings: Savings) -> Rows:
    """Return what computing each common prefix once in a step saves, and whether grouping would save much more."""
    where = f"a sample of {savings.steps:,} of the steps" if savings.is_estimate else "this run"
    counts = f"{savings.tree_tokens:,} of the {savings.tokens:,} tokens in {where}"
    rows = [("Prefixes", f"computed once a step, they leave {counts}: {savings.ratio:.2f}x fewer")]
    if savings.suggests_grouping:
        rows.append(
            ("", f"--group-by-prefix would make that about {savings.grouped_ratio:.1f}x, with less random steps")
        )
    if savings.larger_step:
        step_tokens, ratio = savings.larger_step
        rows.append(("", f"--step-tokens {step_tokens} would make that about {ratio:.1f}x, with fewer steps"))
    if len(rows) > 1 or savings.ratio >= WORTH_GROUPING:
        rows.append(("", "not every model can share them; `padless verify` says whether yours does"))
    return rows
