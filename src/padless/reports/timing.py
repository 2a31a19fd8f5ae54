"""Where a run's time went, and what would help."""

from typing import Any

from padless.config.commands import TrainConfig
from padless.config.options import TrainingMachineOptions
from padless.reports.terminal import Rows, count

NAMES = {"ranks": "waiting on other ranks", "first_pass": "first pass"}
DOMINANT = 0.25  # A share of the time that is too much for anything but the forward and the backward pass.
ONCE = 30  # Seconds that a short run may spend, without comment, on saving or scoring that does not recur.
SMALL_STEP = {"cpu": 256, "mps": 1024, "cuda": 4096}  # Tokens on a rank that leave its matrix products narrow.


def shown_parts(account: dict[str, Any]) -> dict[str, float]:
    """Return the seconds of each part, but for a first pass that the run did not have."""
    return {part: spent for part, spent in account["seconds"].items() if spent or part != "first_pass"}


def time_rows(account: dict[str, Any]) -> Rows:
    """Return an account of time, as run.json has it, in words."""
    seconds = shown_parts(account)
    total = sum(seconds.values())
    parts = ", ".join(f"{NAMES.get(part, part)} {spent / total:.0%}" for part, spent in seconds.items())
    speed = f"{account['tokens'] / account['step_seconds']:,.0f} tokens/s in {count(account['steps'], 'step')}"
    matrix_rate = account.get("matrix_rate")
    if matrix_rate:
        utilization = account["flop_rate"] / matrix_rate
        speed += f"; {utilization:.0%} of the device's measured matrix rate, {matrix_rate / 1e9:,.0f} GFLOP/s"
    rows = [("Time", f"{total:,.1f} s: {parts}"), ("Speed", speed)]
    tokens = account["tokens"]
    computed = account.get("computed_tokens", tokens)
    if computed < tokens:
        rows.append(("Shared", f"{computed:,} tokens were computed for {tokens:,}: {tokens / computed:.1f}x fewer"))
    return rows + [("Advice", line) for line in account.get("advice", ())]


def advice(account: dict[str, Any], config: TrainConfig, *, padded: bool) -> list[str]:
    """Return remedies for the parts that dominate, largest first or, if none does, for forward and backward."""
    seconds = account["seconds"]
    ranks = len(account["of_ranks"]["ranks"])
    step_tokens = account["tokens"] // account["steps"]
    raise_batch = "Raise --step-examples" if config.plan.step_examples else "Raise --step-tokens"
    remedies = {
        "data": _data_remedy(config),
        "ranks": _waiting_remedy(account, config, raise_batch),
        "optimizer": f"A step of {step_tokens:,} tokens is too small for this model. {raise_batch}.",
        "evaluation": "Raise --eval-every, or hold out less." if config.eval.every else "Hold out less.",
        "saving": _saving_remedy(config),
    }
    recurs = {"saving": config.checkpoints.save_every, "evaluation": config.eval.every}

    lines = []
    for part in sorted(remedies, key=lambda part: -seconds[part]):
        share = seconds[part] / sum(seconds.values())
        if share > DOMINANT and (recurs.get(part, True) or seconds[part] > ONCE):
            lines.append(f"{NAMES.get(part, part).capitalize()} took {share:.0%}. {remedies[part]}")
    is_small_step = step_tokens / ranks < SMALL_STEP[config.machine.device or "cpu"]
    if is_small_step and not any(raise_batch in line for line in lines):
        lines.append(
            f"A step gives each rank only {step_tokens // ranks:,} tokens, which leaves its device idle. {raise_batch}."
        )
    return lines or _compute_remedies(config.machine, padded=padded)


def _data_remedy(config: TrainConfig) -> str:
    if config.plan.stream:
        return "A stream tokenizes as it goes. Leave out --stream, or raise --workers."
    return "The store is slow to read. Keep it on a local disk, by --cache-dir or by `padless prepare --out`."


def _saving_remedy(config: TrainConfig) -> str:
    if config.checkpoints.save_every:
        return "Raise --save-every, or give --out a faster disk."
    return "Give --out a faster disk, or pass --keep-last 0 if the run need not be resumed."


def _waiting_remedy(account: dict[str, Any], config: TrainConfig, raise_batch: str) -> str:
    """Return whether a slow disk, a slow device or the network keeps ranks waiting, and what would help."""
    waits = account["of_ranks"]["ranks"]
    reads = account["of_ranks"]["data"]
    slowest = waits.index(min(waits))  # A rank that holds the others up is the one that hardly waits.
    lag = max(waits) - waits[slowest]
    if lag > max(waits) / 2:
        if reads[slowest] - min(reads) > lag / 2:
            return f"Rank {slowest} reads its data slowly. Give --cache-dir a local disk on its machine."
        return f"Rank {slowest} is slowest. Check its device or, if a step holds few sequences, {raise_batch.lower()}."

    machine = config.machine
    accumulates = account["tokens"] / account["steps"] / len(waits) > (machine.micro_tokens or 0)
    if accumulates and machine.is_sharded:
        return (
            "Shards are exchanged in each micro-batch. Raise --micro-tokens, or give --shard-size one machine's ranks."
        )
    return f"Gradients are exchanged in every step. {raise_batch}."


def _compute_remedies(machine: TrainingMachineOptions, *, padded: bool) -> list[str]:
    lines = []
    if machine.checkpointing:
        lines.append("If memory allows, pass --no-activation-checkpointing.")
    if padded:
        lines.append("This model is padded. One that `padless verify` finds packed trains faster.")
    if machine.device == "cuda" and machine.precision == "fp32":
        lines.append("A GPU is much faster with --precision bf16 or fp16.")
    if machine.device == "cuda" and not machine.compile:
        lines.append("For a longer run, --compile pays.")
    return lines
