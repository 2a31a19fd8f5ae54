"""A race's results, in Markdown."""

from dataclasses import dataclass, field
from statistics import median

from benchmarks.contenders import Contender, Result
from benchmarks.rounds import markdown_table, spread
from benchmarks.runs import Setting
from benchmarks.work import Work
from benchmarks.workloads import Workload


@dataclass
class Entry:
    """A contender's runs at its fastest setting."""

    contender: Contender
    setting: Setting
    untried: list[dict] = field(default_factory=list)  # Changes of the setting for which there was no time.
    results: list[Result] = field(default_factory=list)

    def median(self, name: str) -> float:
        return median(getattr(result, name) for result in self.results)


def race_table(workload: Workload, work: Work, entries: list[Entry], rates: dict[str, float]) -> str:
    """`rates` are the FLOP/s that the contenders' own are divided by, each under its title."""
    by_name = {entry.contender.name: entry for entry in entries}
    rows = [_row(workload, work, entry, by_name.get("padless"), rates) for entry in entries]
    lines = [_setup(workload, work, rates), "", markdown_table(rows)]
    if "unshared" in by_name:
        lines += ["", _work_saved(work)]
        if "padless" in by_name:
            gain = by_name["padless"].median("speed") / by_name["unshared"].median("speed")
            lines.append(_time_saved(work, gain))
    for entry in entries:
        untried = [f"{name} {value}" for change in entry.untried for name, value in change.items()]
        if untried:
            lines += ["", f"{entry.contender.title} had no time to try {', '.join(untried)}."]
    return "\n".join(lines)


def _setup(workload: Workload, work: Work, rates: dict[str, float]) -> str:
    lora = f" with LoRA of rank {workload.lora_rank}" if workload.lora_rank else ""
    matrix_rates = ", ".join(f"{title} {rate / 1e9:,.0f} GFLOP/s" for title, rate in rates.items())
    return (
        f"{workload.architecture.title}{lora}; {workload.corpus.title}; limit {workload.max_length:,}; "
        f"steps timed: {workload.timed_steps}, of {work.tokens // workload.timed_steps:,} tokens; {matrix_rates}."
    )


def _row(workload: Workload, work: Work, entry: Entry, padless: Entry | None, rates: dict[str, float]) -> dict:
    speed = entry.median("speed")
    computed_share = entry.median("computed_tokens") / entry.median("tokens")
    flop_rate = work.flops_of(round(computed_share * work.tokens)) * speed / work.tokens
    row = {
        "Trainer": entry.contender.title,
        "Setting": str(entry.setting),
        "Tokens/s (range)": spread([result.speed for result in entry.results], ",.0f"),
    }
    if padless:
        row["padless is"] = f"{padless.median('speed') / speed:.2f}x"
    row["Tokens computed"] = f"{computed_share:.1%}"
    row["Peak memory"] = f"{entry.median('peak_bytes') / 1e9:.2f} GB"
    for title, rate in rates.items():
        row[f"Of {title}"] = f"{flop_rate / rate:.0%}"
    if workload.profiled_steps:
        # The profiler slows the host, so the length of a step is taken from the timed ones.
        busy_a_step = entry.median("busy_seconds") / workload.profiled_steps
        row["GPU busy"] = f"{busy_a_step / (entry.median('seconds') / workload.timed_steps):.0%}"
    row["Held-out loss"] = f"{entry.median('loss'):.4f}"
    return row


def _work_saved(work: Work) -> str:
    return (
        f"The sequences have {work.tokens:,} tokens and their trees {work.tree_tokens:,}: "
        f"{work.tokens / work.tree_tokens:.2f}x the tokens, and {work.flops / work.tree_flops:.2f}x the FLOPs."
    )


def _time_saved(work: Work, gain: float) -> str:
    flop_ratio = work.flops / work.tree_flops
    token_ratio = work.tokens / work.tree_tokens
    return (
        f"Sharing gains {gain:.2f}x, which is {gain / flop_ratio:.0%} of the ratio of FLOPs. It takes "
        f"{flop_ratio / gain:.2f}x the trees' part of the unshared time by FLOPs, "
        f"and {token_ratio / gain:.2f}x by tokens."
    )
