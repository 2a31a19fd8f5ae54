"""The CUDA tests and races, in parts of at most eight minutes each, the most valuable first. None needs a download.

All that a part prints also goes to PART.log, line by line. A failure or the time limit ends only that part.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

LIMIT_SECONDS = 8 * 60
SEARCH_SECONDS = 4 * 60  # The rest is for a run that has begun, which may have a whole model to compile.
PARTS = ["tests", "llama-1b", "tools", "system", "dpo", "smol", "llama-8b-lora", "masked", "translation", "head"]


def command_of(part: str, *, rehearse: bool) -> list[str]:
    """Return the arguments for Python."""
    if part == "tests":
        plugin = ["-p", "tests.simulated_cuda"] if rehearse else []
        return ["-m", "pytest", *plugin, "-v", "--tb=short", "--show-capture=no", "--durations=10", "tests/gpu"]
    command = ["-m", "benchmarks.race", "--device", "cuda", "--only", part]
    if rehearse:
        return [*command, "--rehearse", "--rounds", "1"]
    return [*command, "--search-seconds", str(SEARCH_SECONDS)]


def run_logged(arguments: list[str], log: Path, seconds: float) -> str:
    """Run Python, copying what it prints to `log`. Returns "passed", "failed" or "ran out of time"."""
    process = subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    )
    deadline = time.monotonic() + seconds
    timer = threading.Timer(seconds, os.killpg, (process.pid, signal.SIGKILL))
    timer.start()
    try:
        with log.open("w", buffering=1) as file:
            for line in process.stdout:
                file.write(line)
                print(line, end="", flush=True)
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    finally:
        timer.cancel()
    if process.wait() == 0:
        return "passed"
    return "ran out of time" if time.monotonic() > deadline else "failed"


def has_gpu() -> bool:
    """Asked in another process, so that this one holds nothing."""
    question = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", question]).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="the folder for the logs")
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size, with the CPU standing in for the GPU")
    arguments = parser.parse_args()
    if not arguments.rehearse and not has_gpu():
        parser.error("torch finds no CUDA device. With --rehearse, the CPU stands in for one.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for part in arguments.parts:
        command = command_of(part, rehearse=arguments.rehearse)
        outcomes[part] = run_logged(command, arguments.out / f"{part}.log", LIMIT_SECONDS)
    for part, outcome in outcomes.items():
        print(f"{part}: {outcome}. See {arguments.out / part}.log")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
