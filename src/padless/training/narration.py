"""What a run says of itself before its first step and after its last."""

from padless.data.encoding.tokenizer import Tokenizer
from padless.optim.schedules import learning_rate
from padless.planning.data_spec import DataSpec
from padless.planning.mixture import MixturePlan
from padless.planning.notes import lost_data
from padless.reports import ledger
from padless.reports.best import best_of, improvements
from padless.reports.settings import lora_rows, plan_rows, probe_rows, setting_rows, start_rows
from padless.reports.terminal import Rows
from padless.training.data_sources import DataSource, StoreSource, StreamSource
from padless.training.held_out import HELD_OUT
from padless.training.run import Run


def opening_rows(run: Run) -> Rows:
    config = run.config
    resolved = run.resolved
    data = resolved.data
    offset = resolved.identity.offset
    groups = data.plan.count_groups() if isinstance(data, StoreSource) else None
    return [
        *data_rows(data, run.task.data, resolved.tokenizer, run.total_steps + offset, run.overlaps),
        *probe_rows(config.model.name, run.model.probe.to_json()),
        *lora_rows(run.lora),
        *plan_rows(
            config.plan, data.splitter, config.seed, run.total_steps, data.step_tokens, data.epoch_steps, groups, offset
        ),
        *run.task.describe(data.ledgers),
        *setting_rows(config, highest_rate=_highest_rate(run)),
        *start_rows(config, run.state.step, run.ranks.size, run.model.parallel.shards),
    ]


def _highest_rate(run: Run) -> float | None:
    """Return the highest learning rate that a fork has ahead of it, or None for any other run."""
    first_step = run.resolved.identity.first_step
    if not first_step:
        return None
    options = run.config.optimizer
    end_of_warmup = min(options.warmup_steps or 0, run.total_steps)
    return learning_rate(max(first_step + 1, end_of_warmup), options, run.total_steps)


def data_rows(
    data: DataSource, spec: DataSpec, tokenizer: Tokenizer, steps: int, overlaps: dict[str, int | None]
) -> Rows:
    rows: Rows = []
    trained = []
    if isinstance(data, StoreSource):
        for part, passes in zip(data.mixture.parts, data.passes(steps), strict=True):
            store = part.data.store
            trained.append(store)
            if isinstance(data.plan, MixturePlan):
                rows.append(("Source", f"{part.name}, logged as {part.label}: {passes:.3g} passes in this run"))
            rows += ledger.store_rows(store.ledger, str(store.folder))
            rows += spec.describe_framing(store.manifest, tokenizer)
            rows += ledger.sequence_rows(part.data.account, "Training")
    else:
        rows.append(("Stream", "its ledger is kept in run.json as it is read, and printed at the end"))
    rows += data.spec.describe()
    for name, held_out in data.held_out.items():
        account = held_out.data.account
        if name != HELD_OUT:
            rows.append(("Held-out", name))
        if not any(held_out.data.store is store for store in trained):
            rows += ledger.store_rows(account.ledger, account.store, "Held-out")
        rows += ledger.sequence_rows(account, "Held-out")
        if overlaps[name] is not None:
            rows.append(("", f"{overlaps[name]:,} of these examples also occur in the training data"))
    return rows


def data_losses(data: DataSource) -> list[str]:
    """Return a sentence for each way in which data is lost. `data_rows` has the same figures."""
    accounts = [("held-out", held_out.data.account) for held_out in data.held_out.values()]
    if isinstance(data, StoreSource):
        accounts = [("training", part.data.account) for part in data.mixture.parts] + accounts
    return [f"in the {role} data, {sentence}" for role, account in accounts for sentence in lost_data(account).values()]


def stream_rows(data: DataSource) -> Rows:
    """Return a stream's ledger, which is known only once it has been read."""
    if not isinstance(data, StreamSource):
        return []
    account = data.stream.ledger
    rows = ledger.store_rows(account.ledger, "") + ledger.sequence_rows(account, "Streamed")
    return [*rows, ("", "this counts the first pass, through buffers that the steps may not have used up")]


def ending_lines(run: Run) -> list[str]:
    """Return which weights were saved, and why."""
    evaluations = run.state.evaluations
    options = run.config.eval
    lines = []
    if evaluations:
        lines += [f"{name}: {signature}" for name, signature in evaluations[-1].get("signatures", {}).items()]
    if run.state.step < run.total_steps:
        lines.append(
            f"Stopped early at step {run.state.step}: {options.patience} scores brought no better {options.watched}."
        )
    for metric in options.metrics or ():
        first = evaluations[0]
        best = best_of(evaluations, metric)
        lines.append(
            f"The best {metric} is {best[metric]:.4g}, at step {best['step']}; that model is in best-{metric}."
        )
        if first.get(metric) is not None and not improvements([{}, first, best], metric)[-1]:
            lines.append(f"Before training it was {first[metric]:.4g}, so by {metric} this run brought nothing.")
    result = run.result
    weights = "smoothed weights" if result["smoothed"] else "weights"
    why = f"the best by {result['best_by']}" if result["best_by"] else "the last"
    return [*lines, f"The result has the {weights} of step {result['step']}, {why}."]
