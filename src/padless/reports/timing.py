"""Where a run's time went, and what would help."""

from typing import Any

from padless.config.commands import TrainConfig
from padless.reports.terminal import Rows, count

NAMES = {"ranks": "waiting on other ranks"}
DOMINANT = 0.25  # A share of the time that is too much for anything but the forward and the backward pass.
ONCE = 30  # Seconds that a short run may spend, without comment, on saving or scoring that does not recur.
SMALL_STEP = {"cpu": 256, "mps": 1024, "cuda": 4096}  # Tokens on a rank that leave its matrix products narrow.


def time_rows(account: dict[str, Any]) -> Rows:
    seconds, whole = account["seconds"], sum(account["seconds"].values())
    parts = ", ".join(f"{NAMES.get(part, part)} {spent / whole:.0%}" for part, spent in seconds.items())
    speed = f"{account['tokens'] / account['step_seconds']:,.0f} tokens/s in {count(account['steps'], 'step')}"
    if rate := account.get("matrix_rate"):
        speed += f"; {account['flop_rate'] / rate:.0%} of the device's measured matrix rate, {rate / 1e9:,.0f} GFLOP/s"
    return [("Time", f"{whole:,.1f} s: {parts}"), ("Speed", speed), *(("Advice", a) for a in account.get("advice", ()))]


def advice(account: dict[str, Any], config: TrainConfig, *, padded: bool) -> list[str]:
    """For the parts that dominate, largest first or, if none does, for the passes themselves."""
    seconds, machine = account["seconds"], config.machine
    ranks = len(account["of_ranks"]["ranks"])
    tokens = account["tokens"] // account["steps"]
    larger = f"Raise {'--step-examples' if config.plan.step_examples else '--step-tokens'}"
    remedies = {
        "data": "A stream tokenizes as it goes. Leave out --stream, or raise --workers."
        if config.plan.stream
        else "The store is slow to read. Keep it on a local disk, by --cache-dir or by `padless prepare --out`.",
        "ranks": _of_waiting(account, config, larger),
        "optimizer": f"A step of {tokens:,} tokens is too small for this model. {larger}.",
        "evaluation": "Raise --eval-every, or hold out less." if config.eval.every else "Hold out less.",
        "saving": "Raise --save-every, or give --out a faster disk."
        if config.checkpoints.save_every
        else "Give --out a faster disk, or pass --keep-last 0 if the run need not be resumed.",
    }
    shares = {part: seconds[part] / sum(seconds.values()) for part in sorted(remedies, key=lambda part: -seconds[part])}
    recurs = {"saving": config.checkpoints.save_every, "evaluation": config.eval.every}
    found = [
        f"{NAMES.get(part, part).capitalize()} took {share:.0%}. {remedies[part]}"
        for part, share in shares.items()
        if share > DOMINANT and (recurs.get(part, True) or seconds[part] > ONCE)
    ]
    if tokens / ranks < SMALL_STEP[machine.device or "cpu"] and not any(larger in line for line in found):
        found.append(f"A step gives each rank only {tokens // ranks:,} tokens, which leaves its device idle. {larger}.")
    on_gpu = machine.device == "cuda"
    of_passes = {
        "If memory allows, leave out --activation-checkpointing.": machine.activation_checkpointing,
        "This model is padded. One that `padless verify` finds packed trains faster.": padded,
        "A GPU is much faster with --precision bf16 or fp16.": on_gpu and machine.precision == "fp32",
        "For a longer run, --compile pays.": on_gpu and not machine.compile,
    }
    return found or [line for line, applies in of_passes.items() if applies]


def _of_waiting(account: dict[str, Any], config: TrainConfig, larger: str) -> str:
    """A rank that holds the others up is the one that hardly waits."""
    waits, reads = account["of_ranks"]["ranks"], account["of_ranks"]["data"]
    slowest = waits.index(min(waits))
    if (lead := max(waits) - waits[slowest]) > max(waits) / 2:
        if reads[slowest] - min(reads) > lead / 2:
            return f"Rank {slowest} reads its data slowly. Give --cache-dir a local disk on its machine."
        return f"Rank {slowest} is slowest. Check its device or, if a step holds few sequences, {larger.lower()}."
    has_passes = account["tokens"] / account["steps"] / len(waits) > (config.machine.micro_tokens or 0)
    if has_passes and (config.machine.shard or config.machine.shard_size):
        return "Shards are exchanged in every pass. Raise --micro-tokens, or give --shard-size one machine's ranks."
    return f"Gradients are exchanged in every step. {larger}."
