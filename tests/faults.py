"""Faults to plant in a process that trains. Each takes its rank last, for `processes.start(before=...)`."""

import errno
import os
import signal
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import torch

from padless import Callback, Trainer


def add_callback(callback, patch=setattr):
    """Give this callback to every trainer that the command makes. In pytest's process, `patch` is monkeypatch's."""
    of_job = Trainer.of_job

    def with_callback(job, callbacks=(), **others):
        return of_job(job, [*callbacks, callback], **others)

    patch(Trainer, "of_job", staticmethod(with_callback))


class AfterForward(Callback):
    """Calls `hook(step, batch, sums)` after each forward pass of training. It may change `sums`."""

    def __init__(self, hook):
        self.hook = hook

    def on_train_begin(self, trainer):
        def after_forward(packed, inputs, sums):
            if packed.training:
                self.hook(trainer.run.updater.step, inputs[0], sums)

        trainer.run.model.packed.register_forward_hook(after_forward)


def signal_in_step(step, number, only_rank, rank):
    """Once, in the step's first micro-batch."""
    unsent = [number]

    def send(now, _batch, _sums):
        if now == step and unsent:
            os.kill(os.getpid(), unsent.pop())

    if only_rank in (rank, None):
        add_callback(AfterForward(send))


def killed_in_step(step, rank):
    """Once the step before has been saved in `run`."""

    def die(now, _batch, _sums):
        if now == step:
            while not Path(f"run/checkpoints/step-{step - 1}").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    add_callback(AfterForward(die))


def stream_fails_after(steps, only_rank, rank):
    from padless.batching.stream import StreamReader
    from padless.errors import UserError

    worker_batches = StreamReader.worker_batches

    def failing(*arguments):
        yield from islice(worker_batches(*arguments), steps)
        raise UserError("a.jsonl: the server is gone.")

    if rank == only_rank:
        StreamReader.worker_batches = failing


def slow_disk(seconds, only_rank, rank):
    from padless.data.store.shards import Shard

    span = Shard.span

    def slowly(*arguments):
        time.sleep(seconds)
        return span(*arguments)

    if rank == only_rank:
        Shard.span = slowly


def slow_layers(seconds, way, only_rank, rank):
    """Inside each layer of a Llama, in the pass `forward` or `backward`, once training has begun.

    It is no callback, as ranks wait for each other after those, and the tests of this are about where they wait.
    """
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward

    def slowly(self, hidden):
        output = forward(self, hidden)
        if self.training and way == "forward":
            time.sleep(seconds)
        elif self.training:
            output.register_hook(lambda _: time.sleep(seconds))
        return output

    if rank == only_rank:
        LlamaMLP.forward = slowly


def overflow_on_rank_1(step, rank):
    def overflow(now, _batch, sums):
        if now == step:
            sums["loss"].register_hook(lambda gradient: gradient * torch.inf)

    if rank == 1:
        add_callback(AfterForward(overflow))


class _NoReduction(Callback):
    def on_train_begin(self, trainer):
        def skip_reduction(ddp, _inputs):
            ddp.require_backward_grad_sync = False  # What `no_sync` sets.

        trainer.run.model.parallel.module.register_forward_pre_hook(skip_reduction)


def no_reduction(rank):
    add_callback(_NoReduction())


def forgets_the_optimizer(rank):
    from padless.training import checkpoints

    load = checkpoints.load
    checkpoints.load = lambda path, tensors: load(path, {k: v for k, v in tensors.items() if k.startswith("model/")})


def slow_preparer(seconds, dies, rank):
    from datetime import timedelta

    from padless.data.preparing import prepare
    from padless.distributed import ranks

    build = prepare.build_shards
    ranks.TIMEOUT = timedelta(seconds=2)

    def slowly(*arguments):
        if rank == 0:
            time.sleep(seconds)
            if dies:
                os._exit(2)
        build(*arguments)

    prepare.build_shards = slowly


def before_write(number, kill, rank):
    """The disk is full for, or the process is killed at, the write of this number among those of the second save."""
    from padless.training.checkpointer import Checkpointer

    write = Checkpointer._write  # No hook runs in the thread that saves.
    saves = []
    seen = []

    def noting(self, *arguments):
        saves.append(threading.get_ident())
        try:
            return write(self, *arguments)
        finally:
            saves[-1] = None

    def hit(what):
        if len(saves) == 2 and saves[-1] == threading.get_ident():
            seen.append(what)
            if len(seen) == number + 1:
                os.write(1, f"Planted at {what}\n".encode())
                if kill:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.mkdir", "os.rename") or (kill and event in ("os.remove", "os.rmdir")):
            hit(f"{event} {arguments[0]}")

    fsync = os.fsync
    Checkpointer._write = noting
    os.fsync = lambda file: hit("fsync") or fsync(file)
    sys.addaudithook(audit)


def quick_leases(rank):
    from padless.files import folders, lease

    lease.BEAT_SECONDS = 0.2
    lease.DEAD_SECONDS = 1.0
    folders.RETRY_SECONDS = (0.1, 0.1)


def never_tokenizes(rank):
    from padless.data.preparing import prepare

    quick_leases(rank)
    prepare.build_shards = None
