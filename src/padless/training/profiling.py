"""A `torch.profiler` trace of a few steps."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from padless.errors import inform
from padless.files.folders import Folder
from padless.training.state import Evaluated, Stepped

PROFILED_STEPS = 3


def profiled(
    events: Iterable[Stepped | Evaluated], left: int, folder: Folder, rank: int
) -> Iterator[Stepped | Evaluated]:
    """Pass events on. Of the `left` steps the first warms up, unless it is the only one."""
    events, name = iter(events), f"trace-rank-{rank}.json"

    def steps(count: int) -> Iterator[Stepped | Evaluated]:
        while count and (event := next(events, None)):
            count -= isinstance(event, Stepped)
            yield event

    yield from steps(int(left > 1))
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        yield from steps(min(PROFILED_STEPS, max(1, left - 1)))
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(str(file := Path(scratch, "trace.json")))
        folder.write(name, file.read_bytes())
    inform(f"The trace is in {folder}/{name}. Perfetto and chrome://tracing open it.")
    yield from events
