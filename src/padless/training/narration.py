"""What a run says as it trains: the command prints it, and `padless.train` logs it."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from rich.console import Console

from padless.config.commands import TrainConfig
from padless.data.encoding.tokenizer import Tokenizer
from padless.errors import UserError, inform, warn
from padless.files.ranks import rank
from padless.models.weights import is_out_of_memory
from padless.planning.mixture import MixturePlan
from padless.planning.notes import losses
from padless.reports import ledger
from padless.reports.settings import lora_rows, plan_row, probe_rows, setting_rows, start_rows
from padless.reports.terminal import Rows, count, labelled, log_rows
from padless.reports.timing import time_rows
from padless.training.data_sources import Stored, Streamed
from padless.training.evaluator import HELD_OUT
from padless.training.progress import ending_lines, follow
from padless.training.results import result_of
from padless.training.state import Evaluated
from padless.training.stopping import Stopped
from padless.training.trainer import Run

Outcome = tuple[list[Evaluated], Stopped | None]


def train_printing(run: Run, console: Console) -> Outcome:
    """Train to the end, and return the run's scores and whatever stopped it."""
    with closing(run.events):
        print(labelled(_opening_rows(run)), flush=True)
        evaluations, stopped = follow(run.events, run.steps, console.print, console)
    _close(run, stopped, say=print, alert=print)
    return evaluations, stopped


def train_logging(run: Run) -> Outcome:
    """The same through `logging`, on the first rank. Notes and losses of data are warnings, which show by default."""
    no_terminal = Console(quiet=True, force_terminal=False, force_jupyter=False)
    with closing(run.events):
        if rank():
            return follow(run.events, run.steps, lambda _: None, no_terminal)
        log_rows(_opening_rows(run))
        trained = {part.name: part.data for part in run.data.mixture.parts} if isinstance(run.data, Stored) else {}
        for role, sets in (("training", trained), ("held-out", run.data.held_out)):
            for data in sets.values():
                for sentence in losses(data.account).values():
                    warn(f"in the {role} data, {sentence}")
        evaluations, stopped = follow(run.events, run.steps, inform, no_terminal)
    _close(run, stopped, say=inform, alert=warn)
    return evaluations, stopped


def _opening_rows(run: Run) -> Rows:
    config, data = run.config, run.data
    draws_masks = any(map(ledger.draws_masks, data.ledgers))
    return [
        *data_rows(data, run.tokenizer, run.steps + run.offset, run.also_in_training),
        *probe_rows(config.model.name, vars(run.verdict)),
        *lora_rows(run.lora),
        plan_row(config.plan, config.task, config.seed, run.steps, data.step_tokens, data.epoch_steps, run.offset),
        *setting_rows(config, draws_masks=draws_masks, highest_rate=run.highest_rate),
        *start_rows(config, run.progress.step, run.ranks, run.shards),
    ]


def data_rows(data: Stored | Streamed, tokenizer: Tokenizer, steps: int, overlaps: dict[str, int | None]) -> Rows:
    rows: Rows = [("Stream", "its ledger is kept in run.json as it is read, and printed at the end")]
    trained = []
    if isinstance(data, Stored):
        rows, trained = [], [part.data.store for part in data.mixture.parts]
        passes = data.plan.passes(steps) if isinstance(data.plan, MixturePlan) else [None]
        for part, store, times in zip(data.mixture.parts, trained, passes, strict=True):
            if times is not None:
                rows.append(("Source", f"{part.name}, logged as {part.label}: {times:.3g} passes in this run"))
            rows += ledger.store_rows(store.ledger, str(store.folder)) + ledger.token_rows(store.manifest, tokenizer)
            rows += ledger.sequence_rows(part.data.account, "Training")
    for name, held in data.held_out.items():
        if name != HELD_OUT:
            rows.append(("Held-out", name))
        if not any(held.store is store for store in trained):
            rows += ledger.store_rows(held.account.ledger, held.account.store, "Held-out")
        rows += ledger.sequence_rows(held.account, "Held-out")
        if overlaps[name] is not None:
            rows.append(("", f"{overlaps[name]:,} of these examples also occur in the training data"))
    return rows


def _close(run: Run, stopped: Stopped | None, *, say: Callable[[str], None], alert: Callable[[str], None]) -> None:
    if isinstance(run.data, Streamed):
        account = run.data.stream.ledger
        rows = ledger.store_rows(account.ledger, "") + ledger.sequence_rows(account, "Streamed")
        say(labelled([*rows, ("", "this counts the first pass, through buffers that the steps may not have used up")]))
    if run.progress.skipped:
        alert(f"{count(run.progress.skipped, 'step')} made no update, for an overflow or a loss that was not finite.")
    if run.time:
        say(labelled(time_rows(run.time)))
    if not stopped:
        say("\n".join(ending_lines(run.config, run.progress, run.steps, result_of(run.config, run.progress))))
    elif stopped.step:
        alert(f"Stopped by {stopped.cause}. The same command goes on from the checkpoint of step {stopped.step}.")
    else:
        alert(f"Stopped by {stopped.cause}. The same command goes on from the start, as no checkpoint was saved.")


@contextmanager
def memory_advice(config: TrainConfig | None = None) -> Iterator[None]:
    """Turn a lack of memory into a refusal. Of a run's `config`, it advises only flags that have not been given."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        remedies = ["Lower --micro-tokens or --max-length"]
        if config and not config.machine.activation_checkpointing:
            remedies.append("pass --activation-checkpointing")
        if config and not config.lora.rank and not config.model.from_scratch:
            remedies.append("pass --lora-rank")
        if config and not config.machine.shard:
            remedies.append("pass --shard on several GPUs")
        raise UserError(f"The device is out of memory. {', or '.join(remedies)}.") from None
