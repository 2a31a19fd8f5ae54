"""Train one step of every text architecture of transformers, and write the manual's table of the results."""

import argparse
import gc
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.architecture_table import page, step
from benchmarks.architecture_table.step import FAMILIES, Outcome

CPU_SECONDS = 60  # For each architecture,
MORE_BYTES = 4 * 10**9  # which may also take this much memory beyond the libraries'.


def check_in_fork(family: str, model_type: str, data: Path) -> Outcome:
    """A fork has the libraries loaded already, and leaves nothing behind for the next architecture."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_check, args=(family, model_type, data, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return Outcome(step.CRASHED, "its process failed, or ran out of time or memory")
    finally:
        process.join()


def _check(family: str, model_type: str, data: Path, sender: Connection) -> None:
    memory = psutil.Process().memory_info().vms + MORE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    sender.send(step.check(FAMILIES[family], model_type, data))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="check only these, and keep the page's other rows")
    parser.add_argument("--family", choices=FAMILIES, help="check only this family's")
    parser.add_argument("--page", type=Path, default=page.PAGE, help="the file to write")
    arguments = parser.parse_args()
    known = [(name, each) for name, family in FAMILIES.items() for each in family.model_types]
    unknown = set(arguments.model_types).difference(each for _, each in known)
    if unknown:
        parser.error(f"transformers has no language model of the type {min(unknown)}")
    chosen = [(name, each) for name, each in known if each in (arguments.model_types or [each])]
    chosen = [(name, each) for name, each in chosen if name == (arguments.family or name)]

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)  # No pool of threads survives a fork.
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    outcomes = page.read(arguments.page)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder)
        step.prepare_data(data)
        step.check(FAMILIES["causal"], "llama", data)  # Imports all that training does.
        gc.freeze()
        for family, model_type in chosen:
            start = time.perf_counter()
            outcome = outcomes[family, model_type] = check_in_fork(family, model_type, data)
            seconds = time.perf_counter() - start
            print(f"{family} {model_type} ({seconds:.1f} s): {outcome.result}. {outcome.reason}", flush=True)
            page.write(arguments.page, outcomes)
    return int(any(outcomes[each].result in (step.WRONG, step.CRASHED) for each in chosen))


if __name__ == "__main__":
    sys.exit(main())
