"""Faults to plant in a process that trains. Each takes its rank last, for `processes.start(before=...)`."""

import os
import signal
import time

import torch

from padless.tasks.causal import CausalNetwork
from padless.training import loop


def _before_each_pass(act):
    """Call `act(step, place, loss)` between each forward pass and its way back."""
    accumulate, forward, now = loop._accumulate, CausalNetwork.forward, []

    def noting(*arguments):
        now[:] = arguments[-1], 0
        return accumulate(*arguments)

    def acting(self, batch, *scale):
        sums = forward(self, batch, *scale)
        if scale:
            now[1] += 1
            act(now[0], now[1] - 1, sums["loss"])
        return sums

    loop._accumulate, CausalNetwork.forward = noting, acting


def signal_in_step(step, number, only_rank, rank):
    if only_rank in (rank, None):
        _before_each_pass(lambda now, place, _: (now, place) == (step, 0) and os.kill(os.getpid(), number))


def killed_in_step(step, rank):
    """Late enough for the save of the step before to have finished."""

    def die(now, _place, _loss):
        if now == step:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)

    _before_each_pass(die)


def slow_passes(seconds, rank):
    _before_each_pass(lambda *_: time.sleep(seconds))


def overflow_on_rank_1(step, rank):
    _before_each_pass(lambda now, _, loss: (now, rank) == (step, 1) and loss.register_hook(lambda g: g * torch.inf))


def no_reduction(rank):
    from padless.training.parallel import Parallel

    Parallel.passing = lambda self, last: self.network.no_sync()


def forgets_the_optimizer(rank):
    from padless.training import checkpoints

    load = checkpoints.load
    checkpoints.load = lambda path, tensors: load(path, {k: v for k, v in tensors.items() if k.startswith("model/")})


def slow_preparer(seconds, dies, rank):
    from datetime import timedelta

    from padless.preparing import prepare
    from padless.training import ranks

    build, ranks.TIMEOUT = prepare.build_shards, timedelta(seconds=2)

    def slowly(*arguments):
        if rank == 0:
            time.sleep(seconds)
            dies and os._exit(2)
        build(*arguments)

    prepare.build_shards = slowly
