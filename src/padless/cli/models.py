"""`train`, `eval`, `verify` and `generate`."""

import shlex
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from padless import api
from padless.cli.main import Signalled
from padless.config.commands import EvalConfig, ExportConfig, GenerateConfig, TrainConfig, VerifyConfig
from padless.errors import warn
from padless.files.folders import open_folder
from padless.files.ranks import world_size
from padless.files.strict_json import to_json
from padless.redaction import redacted
from padless.reports import ledger
from padless.reports.run_files import ADAPTER, MODEL
from padless.reports.scores import describe_score
from padless.reports.settings import probe_rows
from padless.reports.terminal import console, count, harmless, labelled
from padless.training.narration import memory_advice, train_printing
from padless.training.state import Evaluated


def run_train(config: TrainConfig) -> list[Evaluated]:
    folder = harmless(str(open_folder(config.out, Path())))
    if world_size() == 1 and config.machine.device in (None, "cuda") and (gpus := torch.cuda.device_count()) > 1:
        command = ["torchrun", "--standalone", "--nproc-per-node", str(gpus), "-m", "padless", *redacted(sys.argv[1:])]
        warn(f"{gpus - 1} of this machine's {gpus} GPUs will idle. The same run on all of them: {shlex.join(command)}")
    with memory_advice(config):
        run = api.train(config)
        if run is None:
            print(f"This run has already finished. Its model is in {folder}/{MODEL}")
            return []
        evaluations, stopped = train_printing(run, console())
    if not stopped:
        adapter = f", and its adapter in {folder}/{ADAPTER}" if run.lora else ""
        print(f"The model is in {folder}/{MODEL}{adapter}")
    if run.watch.signal:
        raise Signalled(run.watch.signal)
    return evaluations


def run_export(config: ExportConfig) -> None:
    done, out = api.export(config), open_folder(config.out, Path())
    if done is None:
        print(harmless(f"The adapter, merged into its base, is in {out}"))
    elif isinstance(done, int):
        kind = "adapter" if config.adapter else "model"
        many, what = len(config.folders), kind if config.which == "model" else f"{config.which} {kind}, as"
        print(harmless(f"The {what} of step {done}{f', averaged over {many} checkpoints,' * (many > 1)} is in {out}"))
    else:
        print(labelled([*ledger.sequence_rows(done[1], "Exported"), ("Parquet", f"{count(done[0], 'row')} in {out}")]))


@memory_advice()
def run_eval(config: EvalConfig, *, as_json: bool = False) -> None:
    score, account, verdict = api.evaluate(config)
    if as_json:
        print(to_json({**asdict(score), "path": verdict.path, "data": account.to_json()}))
    else:
        rows = ledger.store_rows(account.ledger, account.store) + ledger.sequence_rows(account, "Scored")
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
