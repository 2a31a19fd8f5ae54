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
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError, warn
from padless.files.folders import open_folder
from padless.files.ranks import world_size
from padless.files.strict_json import to_json
from padless.models.weights import is_out_of_memory
from padless.planning.mixture import MixturePlan
from padless.reports import ledger
from padless.reports.progress import ending_lines, follow
from padless.reports.scores import describe_score
from padless.reports.settings import lora_rows, plan_row, probe_rows, setting_rows, start_rows
from padless.reports.terminal import Rows, console, count, harmless, labelled
from padless.reports.timing import time_rows
from padless.training.layout import ADAPTER, MODEL
from padless.training.loop import Evaluated


@contextmanager
def _memory_advice(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"The device is out of memory. Lower --micro-tokens or --max-length{remedy}.") from None


@_memory_advice(", or pass --activation-checkpointing, --lora-rank or, on several GPUs, --shard")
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
    rows = data_rows(run.data, run.tokenizer, run.steps, run.also_in_training)
    rows += probe_rows(config.model.name, vars(run.verdict)) + lora_rows(run.lora)
    rows.append(
        plan_row(
            run.config.plan, run.config.task, run.config.seed, run.steps, run.data.step_tokens, run.data.epoch_steps
        )
    )
    rows += setting_rows(run.config, draws_masks=any(map(ledger.draws_masks, run.data.ledgers)))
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
    if run.time:
        print(labelled(time_rows(run.time)))
    if stopped is None:
        print(*ending_lines(run.config, run.progress, run.steps, api.result_of(run.config, run.progress)), sep="\n")
        print(
            f"The model is in {result}" + f", and its adapter in {result.removesuffix(MODEL)}{ADAPTER}" * bool(run.lora)
        )
        return evaluations
    place = (
        f"from the checkpoint of step {stopped.step}" if stopped.step else "from the start, as no checkpoint was saved"
    )
    print(f"Stopped by {stopped.cause}. The same command goes on {place}.", flush=True)
    if stopped.cause == "SIGINT" and run.ranks == 1:
        raise KeyboardInterrupt
    return evaluations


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
            rows += ledger.piece_rows(part.data.account, "Training")
    for name, held in data.held_out.items():
        rows += [("Held-out", name)] * (name != HELD_OUT)
        if not any(held.store is store for store in trained):
            rows += ledger.store_rows(held.account.ledger, held.account.store, "Held-out")
        rows += ledger.piece_rows(held.account, "Held-out")
        if (seen := overlaps[name]) is not None:
            rows.append(("", f"{seen:,} of these examples also occur in the training data"))
    return rows


def run_export(config: ExportConfig) -> None:
    done, out = api.export(config), open_folder(config.out, Path())
    if isinstance(done, int):
        kind = "adapter" if config.adapter else "model"
        many, what = len(config.folders), kind if config.which == "model" else f"{config.which} {kind}, as"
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
                    *probe_rows(config.model.name, vars(verdict)),
                    ("Score", describe_score(vars(score))),
                    *score.signatures.items(),
                ]
            )
        )


def run_verify(config: VerifyConfig, *, as_json: bool = False) -> None:
    verdict = api.verify(config)
    print(to_json(asdict(verdict)) if as_json else labelled(probe_rows(config.model.name, vars(verdict))))


def run_generate(config: GenerateConfig) -> None:
    write = api.generator(config)
    if config.prompt is None and sys.stdin.isatty():
        print("Type a prompt and press Enter. Ctrl-D ends.", file=sys.stderr)
    for prompt in [config.prompt] if config.prompt is not None else filter(str.strip, sys.stdin):
        print(harmless(write(prompt if config.prompt is not None else prompt.rstrip("\r\n"))), flush=True)
