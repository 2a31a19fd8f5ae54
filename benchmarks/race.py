"""padless against its peers: a fresh process for each run, in alternating order, the median of three.

Every peer has padless's allocator settings, precision and compiling. A contender with several settings runs each once
in the first round, and its fastest in the others.
"""

import argparse
import json
import multiprocessing
import os
import platform
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks import contenders, head, headlines, workloads
from benchmarks.contenders import Setting
from benchmarks.rounds import spread, turns
from benchmarks.workloads import Workload

PEERS = {
    "flattening": "Trainer, flattening",
    "grouped": "Trainer, length-grouped",
    "padding": "Trainer, plain padding",
    "trl": "TRL, packing",
}
BERT = {"task": "masked", "layers": 4, "max_length": 512}
MARIAN = {"task": "translation", "layers": 6, "max_length": 256, "step_tokens": 25000}
# Imported once, and CUDA left untouched, so that a fresh process costs seconds.
PRELOADED = ["transformers.trainer", "transformers.models.llama.modeling_llama", "padless.training.trainer"]
LONG = {"max_length": 8192, "step_tokens": 8192}


@dataclass(frozen=True)
class Race:
    """Precision and compiling belong to the race, so that no contender can differ in them."""

    workload: Workload
    batches: dict[str, list[int | None]]  # The sizes that each peer tries.
    precision: str = "fp32"
    is_compiled: bool = False

    def settings(self) -> dict[str, list[Setting]]:
        """What each contender tries. A peer is compiled both as padless is, and in Trainer's own way."""
        ways = ["layers", "model"] if self.is_compiled else [None]
        options = {"micro_tokens": self.workload.step_tokens} if self.workload.is_tiny else {}
        settings = {"padless": [Setting("padless", self.precision, compile=ways[0], options=options)]}
        for peer, batches in self.batches.items():
            settings[PEERS[peer]] = [Setting(peer, self.precision, batch, way) for way in ways for batch in batches]
        return settings


def cpu_races(native_bf16: bool) -> dict[str, Race]:
    races = {
        "text": Race(Workload("text", steps=3), {"flattening": [1, 2, 4], "padding": [2], "trl": [1]}),
        "long": Race(Workload("long", steps=2, **LONG), {"flattening": [2, 4], "trl": [1]}),
        "chat": Race(Workload("chat", steps=3, chats=True), {"flattening": [2, 4]}),
        "lora": Race(Workload("text", steps=3, lora_rank=16), {"flattening": [1, 2, 4]}),
        "masked": Race(Workload("masked", steps=5, **BERT), {"grouped": [4, 8, 16], "padding": [1, 2, 8]}),
    }
    if native_bf16:
        races["bf16"] = Race(Workload("text", steps=3), {"flattening": [2, 4, 8]}, "bf16")
    return races


def gpu_races() -> dict[str, Race]:
    """padless compiles by itself only in runs longer than these, so each job is raced both ways."""

    def random_ids(name, steps=50, **sizes):
        return Workload(name, steps=steps, warm_steps=steps // 5, random_ids=True, **sizes)

    jobs = {
        "text": (random_ids("text"), {"flattening": [None]}),
        "chat": (random_ids("chat", chats=True), {"flattening": [None]}),
        "long": (random_ids("long", **LONG), {"flattening": [None, 22]}),
        "lora": (random_ids("text", lora_rank=16), {"flattening": [None]}),
        "masked": (random_ids("masked", step_tokens=32768, **BERT), {"grouped": [None, 96, 48]}),
        "translation": (random_ids("translation", 20, **MARIAN), {"grouped": [None, 430, 215]}),
        "large": (random_ids("large", 5, step_tokens=32768, layers=30), {"flattening": [22]}),
    }
    races = {}
    for name, (workload, batches) in jobs.items():
        races[name] = Race(workload, batches, "bf16")
        races[f"{name}-compiled"] = Race(workload, batches, "bf16", is_compiled=True)
    return races


@dataclass(frozen=True)
class Machine:
    device: str
    is_simulated: bool = False

    def apart(self, function, *arguments):
        """Its result, from a fresh process."""
        context = multiprocessing.get_context("forkserver")
        with ProcessPoolExecutor(1, context, _simulate_gpu if self.is_simulated else None) as process:
            return process.submit(function, *arguments).result()


def _simulate_gpu() -> None:
    from tests import simulated_cuda

    simulated_cuda.runtime.MEMORY_BYTES = 2**32
    simulated_cuda.install()


def fastest(workload: Workload, settings: list[Setting], folder: Path, machine: Machine) -> tuple[dict, Setting]:
    """The best result and its setting. One that fails, out of memory say, is reported and passed over."""
    tried = []
    for setting in settings:
        try:
            result = machine.apart(contenders.run, workload, setting, folder, machine.device)
        except Exception:
            print(f"  {setting.trainer}, {setting}: failed\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            continue
        print(f"  {setting.trainer}, {setting}: {json.dumps(result)}", file=sys.stderr, flush=True)
        tried.append((result, setting))
    if not tried:
        raise RuntimeError(f"No setting of {settings[0].trainer} ran.")
    return max(tried, key=lambda pair: pair[0]["speed"])


def run_race(job: str, race: Race, machine: Machine, rounds: int) -> str:
    """Its table, in Markdown."""
    workload = race.workload
    chosen = race.settings()
    results: dict[str, list[dict]] = {name: [] for name in chosen}
    rates = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        machine.apart(workloads.build, workload, folder)
        steps = json.loads((folder / "examples.json").read_text())["steps"][workload.warm_steps :]
        for order in turns(chosen, rounds):
            rates.append(machine.apart(contenders.matrix_rate, race.precision, machine.device, workload.is_tiny))
            for name in order:
                result, setting = fastest(workload, chosen[name], folder, machine)
                chosen[name] = [setting]
                results[name].append(result)

    timed = [example for step in steps for example in step]
    flops_a_token = workloads.model_flops(workload, timed) / sum(
        workloads.tokens_of(workload, example) for example in timed
    )
    medians = {name: {key: median(run[key] for run in runs) for key in runs[0]} for name, runs in results.items()}
    if not workload.is_tiny:
        figures = ({name: row[key] for name, row in medians.items()} for key in ("speed", "memory"))
        headlines.record(job if machine.device == "cpu" else f"{job}-gpu", *figures)
    memory, title = ("activations", "Activations") if machine.device == "cuda" else ("memory", "Peak memory")
    lines = [
        f"{workload.layers} layers, limit {workload.max_length:,}, {workload.step_tokens:,} tokens a step, "
        f"{len(steps)} steps timed; `torch.mm` {median(rates) / 1e9:,.0f} GFLOP/s.\n",
        f"| Trainer | Setting | Tokens/s (range) | padless is | {title} | Of `torch.mm` | Held-out loss |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, row in medians.items():
        speeds, setting = [run["speed"] for run in results[name]], chosen[name][0]
        lines.append(
            f"| {name} | {setting} "
            f"| {spread(speeds, ',.0f')} "
            f"| {medians['padless']['speed'] / row['speed']:.2f}x | {row[memory] / 1e9:.2f} GB "
            f"| {row['speed'] * flops_a_token / median(rates):.0%} | {row['loss']:.4f} |"
        )
    return "\n".join(lines)


def heads(machine: Machine, vocabulary: int) -> str:
    precision = "bf16" if machine.device == "cuda" else "fp32"
    lines = [
        f"{head.TARGETS:,} targets, width {head.HIDDEN}, vocabulary {vocabulary:,}, {precision}.\n",
        "| Head | Added memory | Seconds | Loss |",
        "|---|---|---|---|",
    ]
    for name in head.HEADS:
        if row := machine.apart(head.run, name, precision, machine.device, vocabulary):
            lines.append(f"| {name} | {row['memory'] / 1e9:.2f} GB | {row['seconds']:.3g} | {row['loss']:.4f} |")
    return "\n".join(lines)


def hardware(device: str) -> tuple[str, bool]:
    import torch

    from padless.models.devices import choose_precision

    cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    names = (line.partition(":")[2].strip() for line in cpuinfo.splitlines() if "model name" in line)
    cpu = f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name() if device == "cuda" else cpu
    libraries = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
    return f"{name}; {libraries}", choose_precision(None, torch.device(device)) == "bf16"


def table_of(job: str, races: dict[str, Race], machine: Machine, arguments: argparse.Namespace) -> str:
    if job == "head":
        return heads(machine, 256 if arguments.rehearse else head.VOCABULARY)
    race = races[job]
    race = replace(race, batches={peer: sizes for peer, sizes in race.batches.items() if peer in arguments.peers})
    if arguments.rehearse:
        last_sizes = {peer: sizes[-1:] for peer, sizes in race.batches.items()}
        race = replace(race, workload=race.workload.tiny(), batches=last_sizes)
    return run_race(job, race, machine, arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="JOB", help="such as text, head or, on CUDA, text-compiled")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size; for CUDA, on the simulated device")
    arguments = parser.parse_args()
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    on_gpu = arguments.device == "cuda"
    machine = Machine(arguments.device, is_simulated=on_gpu and arguments.rehearse)
    if arguments.rehearse:
        multiprocessing.set_forkserver_preload([*PRELOADED, "bitsandbytes", "tests.simulated_cuda"])
    elif on_gpu:  # On a CPU, torch must be imported after the process is tuned.
        multiprocessing.set_forkserver_preload(PRELOADED)
    description, native_bf16 = machine.apart(hardware, machine.device)
    races = gpu_races() if on_gpu else cpu_races(native_bf16)
    known = [*races, "head"]
    if not set(arguments.only or ()).issubset(known):
        parser.error(f"--only takes these jobs on this device: {', '.join(known)}")
    print(description, flush=True)
    failed = []
    for job in arguments.only or known:
        print(f"\n### {job}\n", flush=True)
        try:
            print(table_of(job, races, machine, arguments), flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(job)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
