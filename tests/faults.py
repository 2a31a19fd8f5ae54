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

from padless.models.packed import PackedModel
from padless.training import state as loop


def _before_each_pass(act):
    """Call `act(step, place, loss)` between each forward pass and its way back."""
    accumulate, forward, now = loop._accumulate, PackedModel.forward, []

    def noting(*arguments):
        now[:] = arguments[-1], 0
        return accumulate(*arguments)

    def acting(self, batch, *scale):
        sums = forward(self, batch, *scale)
        if scale:
            now[1] += 1
            act(now[0], now[1] - 1, sums["loss"])
        return sums

    loop._accumulate, PackedModel.forward = noting, acting


def signal_in_step(step, number, only_rank, rank):
    if only_rank in (rank, None):
        _before_each_pass(lambda now, place, _: (now, place) == (step, 0) and os.kill(os.getpid(), number))


def killed_in_step(step, rank):
    """Once the step before has been saved in `run`."""

    def die(now, _place, _loss):
        if now == step:
            while not Path(f"run/checkpoints/step-{step - 1}").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    _before_each_pass(die)


def stream_fails_after(steps, only_rank, rank):
    from padless.batching.stream import Stream
    from padless.errors import UserError

    shares = Stream.shares

    def failing(*arguments):
        yield from islice(shares(*arguments), steps)
        raise UserError("a.jsonl: the server is gone.")

    if rank == only_rank:
        Stream.shares = failing


def slow_passes(seconds, rank):
    _before_each_pass(lambda *_: time.sleep(seconds))


def slow_disk(seconds, only_rank, rank):
    from padless.data.store.shards import Shard

    span = Shard.span
    Shard.span = lambda *arguments: time.sleep(seconds * (rank == only_rank)) or span(*arguments)


def slow_layers(seconds, way, only_rank, rank):
    """Inside each layer of a Llama, on the way `forward` or `backward`, once training has begun."""
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward

    def slowly(self, hidden):
        output = forward(self, hidden)
        if self.training and rank == only_rank:
            time.sleep(seconds) if way == "forward" else output.register_hook(lambda _: time.sleep(seconds))
        return output

    LlamaMLP.forward = slowly


def overflow_on_rank_1(step, rank):
    _before_each_pass(lambda now, _, loss: (now, rank) == (step, 1) and loss.register_hook(lambda g: g * torch.inf))


def no_reduction(rank):
    from padless.distributed.parallelize import Parallel

    Parallel.passing = lambda self, last: self.network.no_sync()


def forgets_the_optimizer(rank):
    from padless.training import checkpoints

    load = checkpoints.load
    checkpoints.load = lambda path, tensors: load(path, {k: v for k, v in tensors.items() if k.startswith("model/")})


def slow_preparer(seconds, dies, rank):
    from datetime import timedelta

    from padless.data.preparing import prepare
    from padless.distributed import ranks

    build, ranks.TIMEOUT = prepare.build_shards, timedelta(seconds=2)

    def slowly(*arguments):
        if rank == 0:
            time.sleep(seconds)
            dies and os._exit(2)
        build(*arguments)

    prepare.build_shards = slowly


def before_write(number, kill, rank):
    """The disk is full for, or the process is killed at, the write of this number among those of the second save."""
    from padless.training.checkpointer import Saver

    write, saves, seen = Saver._write, [], []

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
                kill and os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.mkdir", "os.rename") or (kill and event in ("os.remove", "os.rmdir")):
            hit(f"{event} {arguments[0]}")

    fsync = os.fsync
    Saver._write, os.fsync = noting, lambda file: hit("fsync") or fsync(file)
    sys.addaudithook(audit)


def quick_leases(rank):
    from padless.files import folders, lease

    lease.BEAT_SECONDS, lease.DEAD_SECONDS, folders.RETRY_SECONDS = 0.2, 1.0, (0.1, 0.1)


def never_tokenizes(rank):
    from padless.data.preparing import prepare

    quick_leases(rank)
    prepare.build_shards = None
