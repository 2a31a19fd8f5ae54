"""`train`, `eval`, `verify` and `generate`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from padless import api
from padless.config.options import EvalConfig, GenerateConfig, TrainConfig, VerifyConfig
from padless.errors import UserError
from padless.files.strict_json import to_json
from padless.reports import ledger
from padless.reports.progress import describe_score, follow
from padless.reports.settings import probe_rows, setting_rows
from padless.reports.terminal import console, harmless, labelled
from padless.training.folder import MODEL
from padless.training.loop import Evaluated


@contextmanager
def _memory_advice(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"The device is out of memory. Lower --micro-tokens or --max-length{remedy}.") from None


@_memory_advice(", or pass --activation-checkpointing")
def run_train(config: TrainConfig) -> list[Evaluated]:
    result = harmless(str(Path(config.out, MODEL)))
    if (run := api.train(config)) is None:
        print(f"This run has already finished. Its model is in {result}")
        return []
    account, held_out = run.data.account, run.held_out
    rows = ledger.store_rows(account.ledger, account.store) + ledger.token_rows(run.data.store.manifest, run.tokenizer)
    rows += ledger.piece_rows(account, "Training")
    if held_out:
        if held_out.store is not run.data.store:
            rows += ledger.store_rows(held_out.account.ledger, held_out.account.store, "Held-out")
        rows += ledger.piece_rows(held_out.account, "Held-out")
        rows.append(("", f"{run.also_in_training:,} of these examples also occur in the training data"))
    rows += probe_rows(config.model.name, run.verdict) + setting_rows(run.config, run.steps, run.plan.epoch_steps)
    print(labelled(rows), flush=True)
    evaluations = follow(run.events, run.steps, console())
    print(f"The model is in {result}")
    return evaluations


@_memory_advice("")
def run_eval(config: EvalConfig, *, as_json: bool = False) -> None:
    score, account, verdict = api.evaluate(config)
    if as_json:
        print(to_json({**asdict(score), "path": verdict.path, "data": asdict(account)}))
    else:
        rows = ledger.store_rows(account.ledger, account.store) + ledger.piece_rows(account, "Scored")
        print(labelled([*rows, *probe_rows(config.model.name, verdict), ("Score", describe_score(score))]))


def run_verify(config: VerifyConfig, *, as_json: bool = False) -> None:
    verdict = api.verify(config)
    print(to_json(asdict(verdict)) if as_json else labelled(probe_rows(config.model.name, verdict)))


def run_generate(config: GenerateConfig) -> None:
    write = api.generator(config)
    if config.prompt is None and sys.stdin.isatty():
        print("Type a prompt and press Enter. Ctrl-D ends.", file=sys.stderr)
    for prompt in [config.prompt] if config.prompt is not None else filter(str.strip, sys.stdin):
        print(harmless(write(prompt if config.prompt is not None else prompt.rstrip("\r\n"))), flush=True)
