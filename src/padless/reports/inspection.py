"""What `inspect` shows beside the ledger."""

from padless.planning.costs import Costs
from padless.reports.terminal import Rows

BAR = 30


def length_bins(lengths: dict[str, int]) -> list[tuple[str, int]]:
    """From the shortest example's to the longest's, the empty ones too."""
    powers = [int(limit).bit_length() - 1 for limit in lengths]
    limits = [2**power for power in range(min(powers), max(powers) + 1)]
    return [(f"{limit // 2 + 1:,} to {limit:,}", lengths.get(str(limit), 0)) for limit in limits]


def length_rows(lengths: dict[str, int], *, of_pairs: bool) -> Rows:
    bins, total, so_far = length_bins(lengths), sum(lengths.values()), 0
    rows = [("Lengths", f"examples by {'their longer side' if of_pairs else 'their tokens'}, and the share so far")]
    width, digits = len(bins[-1][0]), len(f"{total:,}")
    for label, number in bins:
        bar, so_far = "#" * -(-BAR * number // max(lengths.values())), so_far + number
        rows.append(("", f"{label:>{width}}  {bar:<{BAR}} {number:>{digits},} {so_far / total:>6.1%}"))
    return rows


def cost_rows(costs: Costs, max_length: int) -> Rows:
    ways = {
        f"padded to the limit of {max_length:,}": costs.padded_to_limit,
        f"padded to the longest of {costs.batch}": costs.padding,
        f"length-grouped batches of {costs.batch}": costs.length_grouping,
        "padless": costs.padless,
    }
    width, digits = max(map(len, ways)), len(f"{max(ways.values()):,}")
    rows = [
        (
            "Cost",
            "tokens that go through the model in this run" + ", estimated from its first steps" * costs.is_estimate,
        )
    ]
    for way, tokens in ways.items():
        share = 1 - costs.padless / tokens
        rows.append(
            ("", f"{way:<{width}}  {tokens:>{digits},}  {tokens / costs.padless:>6.2f}x  {share:>4.0%} padding")
        )
    return rows
