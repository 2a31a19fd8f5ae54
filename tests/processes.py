"""`padless` in real processes, forked from one that has imported it already."""

import multiprocessing
import os
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])
# The server does not take over `sys.path`, and passes in silence over a module that it cannot find.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(arguments, environment, folder, log, before):
    assert "tests.preloaded" in sys.modules, "Each process would spend seconds on its imports."
    import torch

    from padless.cli import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    main.ECHO_SECONDS = 0
    if before:
        before(int(environment["RANK"]))
    sys.argv = ["padless", *arguments]
    sys.exit(main.main())


@dataclass
class Job:
    processes: list
    log: Path

    def wait(self, status=0, seconds=120):
        """All that the ranks printed. Each must end with `status`, unless that is None."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        found = [process.exitcode for process in self.processes]
        self.kill()
        printed = self.log.read_text() if self.log.exists() else ""
        assert None not in found, f"It hangs: {printed}"
        assert status is None or found == [status] * len(found), printed
        return printed

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()

    def until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline or not all(process.is_alive() for process in self.processes):
                raise AssertionError(self.wait(None, 0))
            time.sleep(0.002)


def start(*arguments, ranks=1, hosts=1, before=None):
    """`before(rank)`, a function that can be imported, runs first in each. Each host has a cache of its own."""
    port, log, processes = free_port(), Path(f".log-{time.monotonic_ns()}").absolute(), []
    for rank in range(ranks):
        host, local_rank = divmod(rank, ranks // hosts)
        place = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": ranks // hosts}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
        place["XDG_CACHE_HOME"] = os.environ["XDG_CACHE_HOME"] + f"/{host}" * (hosts > 1)
        environment = dict(os.environ) | {name: str(value) for name, value in place.items()}
        given = ([str(argument) for argument in arguments], environment, Path.cwd(), log, before)
        processes.append(_CONTEXT.Process(target=_rank, args=given))
        processes[-1].start()
    return Job(processes, log)


def run(*arguments, status=0, **others):
    return start(*arguments, **others).wait(status)
