"""The host's time to plan, read and collate one rank's part of a step, with shared prefixes and without.

The other ranks are simulated: what each would send is worked out first, and only unpickling it is timed.
"""

import argparse
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks import architectures, corpora, data
from benchmarks.rounds import markdown_table
from padless.batching.assignment import BatchLayout
from padless.batching.step import Step, read_step
from padless.models.flops import sharing_costs
from padless.models.layers import attention_par
from padless.planning.account import select
from padless.planning.mixture import Mixture, Part
from padless.planning.plan import Plan
from padless.tasks.causal.data import DATA_SPEC, CausalSplitter

STEPS = [(32768, 1), (327680, 1), (4 * 2**20, 256)]  # Tokens and ranks.
TINY_STEPS = [(8192, 1), (32768, 4)]
MICRO_TOKENS = 8192
MAX_LENGTH = 4096
REPEATS = 5
# The tokens of a prefix, and the documents that begin with it. Their other tokens have Dolly's lengths.
SHAPES = {
    "nothing": (0, 1),
    "one system prompt": (corpora.SYSTEM_TOKENS, 2**30),
    "a prompt to every eight": (corpora.SYSTEM_TOKENS, 8),
}


@dataclass(frozen=True)
class CountingSplitter(CausalSplitter):
    tokens_read: list[int] = field(default_factory=list, compare=False)

    def read(self, store, sequences):
        self.tokens_read.append(int(sequences.sizes.sum()))
        return super().read(store, sequences)


class _Sent(Exception):
    """A rank has reached an exchange whose other values are not known yet."""


class SimulatedRanks:
    """Runs every rank up to each exchange in turn. `read` takes a rank and its `all_gather`."""

    def __init__(self, read: Callable[[int, Callable], Step], world_size: int) -> None:
        self._read = read
        self._exchanges: list[list[bytes]] = []
        while self._next_value(0) is not None:
            self._exchanges.append([self._next_value(rank) for rank in range(world_size)])

    @property
    def bytes_gathered(self) -> int:
        return sum(len(value) for exchange in self._exchanges for value in exchange)

    def step_of(self, rank: int) -> Step:
        exchanges = iter(self._exchanges)

        def all_gather(value):
            sent = pickle.dumps(value)
            exchange = next(exchanges, None)
            if exchange is None:
                raise _Sent(sent)
            return [pickle.loads(each) for each in exchange]

        return self._read(rank, all_gather)

    def _next_value(self, rank: int) -> bytes | None:
        try:
            self.step_of(rank)
        except _Sent as sent:
            return sent.args[0]
        return None


@dataclass(frozen=True)
class Measurement:
    seconds: float
    step: Step
    tokens_read: int
    bytes_gathered: int


def documents(prefix_tokens: int, family_size: int, tokens: int) -> Iterator[np.ndarray]:
    """Yield documents of random ids for as long as they fit in so many tokens."""
    random = np.random.default_rng(0)
    while True:
        prefix = random.integers(data.SMALL_VOCABULARY, size=prefix_tokens)
        for _ in range(family_size):
            length = round(np.interp(random.random(), corpora.QUANTILES, corpora.TEXT_LENGTHS))
            ids = np.append(prefix, random.integers(data.SMALL_VOCABULARY, size=length))[:MAX_LENGTH]
            tokens -= len(ids)
            if tokens < 0:
                return
            yield ids


def measure(store, layout: BatchLayout, step_tokens: int, world_size: int) -> Measurement:
    """Time the first rank's work on a store that makes one step."""
    splitter = CountingSplitter(DATA_SPEC.store_splitter(store, MAX_LENGTH).settings)
    selected = select(store, splitter)
    mixture = Mixture([Part(selected)])
    plan = Plan(selected.selection, step_tokens, seed=0)

    def read(rank: int, all_gather: Callable) -> Step:
        return read_step(mixture, plan.step(0), layout, torch.device("cpu"), rank, world_size, all_gather)

    ranks = SimulatedRanks(read, world_size)
    seconds = []
    for _ in range(REPEATS):
        splitter.tokens_read.clear()
        began = time.perf_counter()
        step = ranks.step_of(0)
        list(step)
        seconds.append(time.perf_counter() - began)
    return Measurement(median(seconds), step, sum(splitter.tokens_read), ranks.bytes_gathered)


def row(shape: str, step_tokens: int, world_size: int, layout: BatchLayout) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        store = data.store_of_ids(documents(*SHAPES[shape], step_tokens), Path(scratch))
        shared = measure(store, layout, step_tokens, world_size)
        unshared = measure(store, replace(layout, sharing=None), step_tokens, world_size)
    step = shared.step
    added_seconds = shared.seconds - unshared.seconds
    fastest = step.computed_tokens / world_size / (100 * added_seconds)  # Of the rank's device, in computed tokens.
    return {
        "Shared": shape,
        "Tokens": f"{step.tokens:,}",
        "Ranks": str(world_size),
        "Computed": f"{step.computed_tokens / step.tokens:.1%}",
        "Not sharing": f"{1000 * unshared.seconds:.1f} ms",
        "Sharing": f"{1000 * shared.seconds:.1f} ms",
        "Read by the rank": f"{shared.tokens_read / step.tokens:.2%}",
        "Gathered": f"{shared.bytes_gathered / 1000:,.1f} KB",
        "Sharing adds under 1% up to": f"{fastest:,.0f} tokens/s" if added_seconds > 0 else "any speed",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size")
    steps = TINY_STEPS if parser.parse_args().rehearse else STEPS
    torch.set_num_threads(1)
    model = architectures.LLAMA_1B.model("meta")
    layout = BatchLayout(
        MICRO_TOKENS, attention_par=attention_par(model), sharing=sharing_costs(model, keeps_gathered_keys=True)
    )
    rows = [row(shape, step_tokens, world_size, layout) for shape in SHAPES for step_tokens, world_size in steps]
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
