"""padless against its peers: a fresh process for each run, in alternating order, the median of three.

A contender with several settings runs each once in the first round, and its fastest in the others.
"""

import argparse
import json
import multiprocessing
import os
import platform
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks import contenders, head, headlines, workloads
from benchmarks.contenders import Setting
from benchmarks.rounds import spread, turns
from benchmarks.workloads import Workload

FLAT, PADDED, TRL = "Trainer, flattening", "Trainer, plain padding", "TRL, packing"
GROUPED, ALLOCATOR = "Trainer, length-grouped", ", with our allocator settings"
TUNED, PEFT = FLAT + ALLOCATOR, "Trainer, PEFT and flattening"
BERT = {"task": "masked", "layers": 4, "max_length": 512}
MARIAN = {"task": "translation", "layers": 6, "max_length": 256, "step_tokens": 25000}


def cpu_races(native_bf16: bool) -> dict[str, tuple[Workload, dict[str, list[Setting]]]]:
    def flat(*batches, **others):
        return [Setting("flattening", batch=batch, **others) for batch in batches]

    ours = {"padless": [Setting("padless")]}
    trl = {TRL: [Setting("trl", batch=1)]}
    text = {FLAT: flat(1, 2, 4), TUNED: flat(2, 4, allocator=True), PADDED: [Setting("padding", batch=2)]}
    lora = {PEFT: flat(1, 2, 4), PEFT + ALLOCATOR: flat(2, 4, allocator=True)}
    masked = {
        GROUPED: [Setting("grouped", batch=batch) for batch in (4, 8, 16)],
        GROUPED + ALLOCATOR: [Setting("grouped", batch=8, allocator=True)],
        PADDED: [Setting("padding", batch=batch) for batch in (1, 2, 8)],
    }
    races = {
        "text": (Workload("text", steps=3), ours | text | trl),
        "long": (Workload("long", steps=2, max_length=8192, step_tokens=8192), ours | trl),
        "chat": (Workload("chat", steps=3, chats=True), ours | {FLAT: flat(2, 4)}),
        "lora": (Workload("text", steps=3, lora_rank=16), ours | lora),
        "masked": (Workload("masked", steps=5, **BERT), ours | masked),
    }
    if native_bf16:
        peers = {FLAT: flat(4) + flat(2, 4, 8, precision="bf16"), TUNED: flat(4, 8, precision="bf16", allocator=True)}
        races["bf16"] = (Workload("text", steps=3), {"padless": [Setting("padless", "bf16")]} | peers)
    return races


def gpu_races() -> dict[str, tuple[Workload, dict[str, list[Setting]]]]:
    def race(name, batches, steps=50, peer=(FLAT, "flattening"), **sizes):
        # padless compiles by itself only in runs longer than these, so both ways are shown.
        field = {
            "padless": [Setting("padless", "bf16", options={"compile": True})],
            "padless, short runs": [Setting("padless", "bf16", options={"compile": False})],
            peer[0]: [Setting(peer[1], "bf16", batch) for batch in batches],
        }
        return Workload(name, steps=steps, warm_steps=steps // 5, random_ids=True, **sizes), field

    return {
        "text": race("text", [None]),
        "chat": race("chat", [None], chats=True),
        "long": race("long", [None, 22], max_length=8192, step_tokens=8192),
        "lora": race("text", [None], peer=(PEFT, "flattening"), lora_rank=16),
        "masked": race("masked", [None, 96, 48], peer=(GROUPED, "grouped"), step_tokens=32768, **BERT),
        "translation": race("translation", [None, 430, 215], 20, (GROUPED, "grouped"), **MARIAN),
        "large": race("large", [22], 5, step_tokens=32768, layers=30),
    }


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(function, *arguments).result()


def race(job: str, workload: Workload, field: dict[str, list[Setting]], device: str, rounds: int) -> str:
    results: dict[str, list[dict]] = {}
    chosen, rates = dict(field), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        apart(workloads.build, workload, folder)
        steps = json.loads((folder / "examples.json").read_text())["steps"][workload.warm_steps :]
        for order in turns(field, rounds):
            rates.append(apart(contenders.matrix_rate, field["padless"][0].precision, device))
            for name in order:
                tried = [
                    (apart(contenders.run, workload, setting, folder, device), setting) for setting in chosen[name]
                ]
                for result, setting in tried:
                    print(f"  {name} ({setting.trainer}, {setting}): {json.dumps(result)}", file=sys.stderr, flush=True)
                result, setting = max(tried, key=lambda pair: pair[0]["speed"])
                chosen[name] = [setting]
                results.setdefault(name, []).append(result)

    timed = [example for step in steps for example in step]
    flops_a_token = workloads.model_flops(workload, timed) / sum(
        workloads.tokens_of(workload, example) for example in timed
    )
    medians = {name: {key: median(run[key] for run in runs) for key in runs[0]} for name, runs in results.items()}
    if device == "cpu":
        headlines.record(job, *({name: row[key] for name, row in medians.items()} for key in ("speed", "memory")))
    memory, title = ("activations", "Activations") if device == "cuda" else ("memory", "Peak memory")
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


def heads(device: str) -> str:
    precision = "bf16" if device == "cuda" else "fp32"
    lines = [
        f"{head.TARGETS:,} targets, width {head.HIDDEN}, vocabulary {head.VOCABULARY:,}, {precision}.\n",
        "| Head | Added memory | Seconds | Loss |",
        "|---|---|---|---|",
    ]
    for name in head.HEADS:
        if row := apart(head.run, name, precision, device):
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    usual = ["text", "chat", "long", "lora", "bf16", "masked", "translation", "head"]
    parser.add_argument(
        "--only", nargs="+", choices=[*usual, "large"], default=usual, help="large and translation need CUDA"
    )
    arguments = parser.parse_args()
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if arguments.device == "cuda":  # Imported once, and CUDA left untouched, so that a fresh process costs seconds.
        multiprocessing.set_forkserver_preload(["transformers.trainer", "transformers.models.llama.modeling_llama"])
    description, native_bf16 = apart(hardware, arguments.device)
    print(description, flush=True)
    for name, (workload, field) in (gpu_races() if arguments.device == "cuda" else cpu_races(native_bf16)).items():
        if name in arguments.only:
            print(f"\n### {name}\n\n{race(name, workload, field, arguments.device, arguments.rounds)}", flush=True)
    if "head" in arguments.only:
        print(f"\n### head\n\n{heads(arguments.device)}")


if __name__ == "__main__":
    main()
