"""`train`."""

import shlex
import sys

import torch

from padless.cli.main import Signalled
from padless.config.commands import TrainConfig
from padless.errors import warn
from padless.files.ranks import world_size
from padless.redaction import redacted
from padless.reports.screens import StandardOutput
from padless.training.job import Job
from padless.training.trainer import Trained, Trainer


def run_train(config: TrainConfig) -> Trained:
    gpus = torch.cuda.device_count() if config.machine.device in (None, "cuda") else 0
    if world_size() == 1 and gpus > 1:
        command = ["torchrun", "--standalone", "--nproc-per-node", str(gpus), "-m", "padless", *redacted(sys.argv[1:])]
        warn(f"{gpus - 1} of this machine's {gpus} GPUs will idle. The same run on all of them: {shlex.join(command)}")
    signals: list[int] = []
    trained = Trainer.of_job(Job(config), screen=StandardOutput(), on_signal=signals.append).fit()
    if signals:
        raise Signalled(signals[0])
    return trained
