"""`train`, `eval`, `verify` and `generate`."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from padless import api
from padless.api.scoring import HELD_OUT
from padless.api.supplies import Stored, Streamed
from padless.config.commands import EvalConfig, ExportConfig, GenerateConfig, TrainConfig, VerifyConfig
from padless.errors import UserError, warn
from padless.files.folders import open_folder
from padless.files.ranks import world_size
from padless.files.strict_json import to_json
from padless.models.weights import is_out_of_memory
from padless.planning.mixture import MixturePlan
from padless.reports import ledger
from padless.reports.progress import describe_score, ending_lines, follow
from padless.reports.settings import probe_rows, setting_rows, start_rows
from padless.reports.terminal import console, count, harmless, labelled
from padless.training.folder import MODEL
from padless.training.loop import Evaluated


@contextmanager
def _memory_advice(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"The device is out of memory. Lower --micro-tokens or --max-length{remedy}.") from None


@_memory_advice(", or pass --activation-checkpointing or, on several GPUs, --shard")
def run_train(config: TrainConfig) -> list[Evaluated]:
    result = harmless(f"{open_folder(config.out, Path())}/{MODEL}")
    if world_size() == 1 and config.machine.device in (None, "cuda") and (gpus := torch.cuda.device_count()) > 1:
        command = ["torchrun", "--standalone", "--nproc-per-node", str(gpus), "-m", "padless", *sys.argv[1:]]
        warn(f"{gpus - 1} of this machine's {gpus} GPUs will idle. The same run on all of them: {shlex.join(command)}")
    if world_size() == 1 and config.machine.shard:
        warn("--shard does nothing in one process. Start with torchrun to spread the model.")
    if (run := api.train(config)) is None:
        print(f"This run has already finished. Its model is in {result}")
        return []
    rows = _data_rows(run) + probe_rows(config.model.name, run.verdict)
    draws = any(map(ledger.draws_masks, run.data.ledgers))
    rows += setting_rows(run.config, run.steps, run.data.step_tokens, run.data.epoch_steps, draws_masks=draws)
    rows += start_rows(run.config, run.progress.step, run.ranks, run.shards)
    print(labelled(rows), flush=True)
    evaluations, stopped = follow(run.events, run.steps, console())
    if isinstance(run.data, Streamed):
        account = run.data.stream.ledger
        rows = ledger.store_rows(account.ledger, "") + ledger.piece_rows(account, "Streamed")
        print(
            labelled([*rows, ("", "this counts the first pass, through buffers that the steps may not have used up")])
        )
    if run.progress.skipped:
        print(f"{count(run.progress.skipped, 'step')} made no update, for an overflow or a loss that was not finite.")
    if stopped is None:
        print(*ending_lines(run.config, run.progress, run.steps, api.result_of(run.config, run.progress)), sep="\n")
        print(f"The model is in {result}")
        return evaluations
    place = (
        f"from the checkpoint of step {stopped.step}" if stopped.step else "from the start, as no checkpoint was saved"
    )
    print(f"Stopped by {stopped.cause}. The same command goes on {place}.", flush=True)
    if stopped.cause == "SIGINT" and run.ranks == 1:
        raise KeyboardInterrupt
    return evaluations


def _data_rows(run: api.Run) -> ledger.Rows:
    rows: ledger.Rows = [("Stream", "its ledger is kept in run.json as it is read, and printed at the end")]
    trained = []
    if isinstance(data := run.data, Stored):
        rows, trained = [], [part.data.store for part in data.mixture.parts]
        passes = data.plan.passes(run.steps) if isinstance(data.plan, MixturePlan) else [None]
        for part, store, times in zip(data.mixture.parts, trained, passes, strict=True):
            if times is not None:
                rows.append(("Source", f"{part.name}, logged as {part.label}: {times:.3g} passes in this run"))
            rows += ledger.store_rows(store.ledger, str(store.folder)) + ledger.token_rows(
                store.manifest, run.tokenizer
            )
            rows += ledger.piece_rows(part.data.account, "Training")
    for name, held in data.held_out.items():
        rows += [("Held-out", name)] * (name != HELD_OUT)
        if not any(held.store is store for store in trained):
            rows += ledger.store_rows(held.account.ledger, held.account.store, "Held-out")
        rows += ledger.piece_rows(held.account, "Held-out")
        if (seen := run.also_in_training[name]) is not None:
            rows.append(("", f"{seen:,} of these examples also occur in the training data"))
    return rows


def run_export(config: ExportConfig) -> None:
    done, out = api.export(config), open_folder(config.out, Path())
    if isinstance(done, int):
        many, what = len(config.folders), "model" if config.which == "model" else f"{config.which} model, as"
        print(harmless(f"The {what} of step {done}{f', averaged over {many} checkpoints,' * (many > 1)} is in {out}"))
    else:
        print(labelled([*ledger.piece_rows(done[1], "Exported"), ("Parquet", f"{count(done[0], 'row')} in {out}")]))


@_memory_advice("")
def run_eval(config: EvalConfig, *, as_json: bool = False) -> None:
    score, account, verdict = api.evaluate(config)
    if as_json:
        print(to_json({**asdict(score), "path": verdict.path, "data": asdict(account)}))
    else:
        rows = ledger.store_rows(account.ledger, account.store) + ledger.piece_rows(account, "Scored")
        print(
            labelled(
                [
                    *rows,
                    *probe_rows(config.model.name, verdict),
                    ("Score", describe_score(score)),
                    *score.signatures.items(),
                ]
            )
        )


def run_verify(config: VerifyConfig, *, as_json: bool = False) -> None:
    verdict = api.verify(config)
    print(to_json(asdict(verdict)) if as_json else labelled(probe_rows(config.model.name, verdict)))


def run_generate(config: GenerateConfig) -> None:
    write = api.generator(config)
    if config.prompt is None and sys.stdin.isatty():
        print("Type a prompt and press Enter. Ctrl-D ends.", file=sys.stderr)
    for prompt in [config.prompt] if config.prompt is not None else filter(str.strip, sys.stdin):
        print(harmless(write(prompt if config.prompt is not None else prompt.rstrip("\r\n"))), flush=True)
