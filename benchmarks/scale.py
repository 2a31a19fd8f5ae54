"""Planning a huge store, dealing steps to many ranks, two processes against one, resuming and streaming."""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import corpora, data, workloads
from benchmarks.rounds import spread

STEP_TOKENS, LIMIT = 4 * 2**20, 8192
# Weights in the layers and the head, over layers x width.
ATTENTION_PAR = {"SmolLM2-135M": 134.5e6 / (30 * 576), "Llama 3 8B": 7.505e9 / (32 * 4096)}
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def padless(*arguments, ranks: int = 1) -> float:
    """The seconds that the command takes."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    began, command = time.perf_counter(), [sys.executable, *launcher * (ranks > 1), "-m", "padless", *arguments]
    subprocess.run([*map(str, command)], env=ONE_THREAD, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def metrics(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def first_step(folder: str) -> None:
    """All that `train` does with a store before it reads a token. Run in a process of its own."""
    import resource

    from padless.batching.assignment import BatchLayout, assign_to_ranks
    from padless.data.store.store import Store
    from padless.planning.account import select
    from padless.planning.plan import Plan
    from padless.tasks.causal.data import DATA_SPEC

    began = time.perf_counter()
    store = Store(Path(folder))
    plan = Plan(select(store, DATA_SPEC.store_splitter(store, LIMIT)).selection, STEP_TOKENS, seed=0)
    assign_to_ranks(plan.step(0), BatchLayout(32768), 256)
    seconds, kilobytes = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"| {len(store):,} | {plan.epoch_steps:,} | {seconds:.1f} | {kilobytes * 1024 / 1e9:.2f} GB |")


def planning(folder: Path) -> None:
    """One real shard, which the manifest lists over and over. Each listing is opened and mapped on its own."""
    rows = 100_000
    store = data.store_of_lengths(data.lengths("wikipedia_512", rows), folder)
    print("| Examples | Steps | Seconds to the first | Peak memory |\n|---|---|---|---|", flush=True)
    for examples in (10**8, 10**9):
        replace(store.manifest, shards=store.manifest.shards * (examples // rows)).write(store.folder)
        alone(first_step, store.folder)


def alone(function, path: Path) -> None:
    """Through a shell, as a forked process would inherit this one's peak."""
    code = f"from benchmarks.scale import {function.__name__} as run; run({str(path)!r})"
    subprocess.run(["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", code], check=True)


def streamed(file: str) -> None:
    """A pass with no model, imports included. Run in a process of its own."""
    import resource

    began = time.perf_counter()
    import padless

    ends = [time.perf_counter() - began for _ in padless.Stream(file, tokenizer=data.SMOL)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"| {Path(file).stat().st_size / 1e6:.0f} MB | {ends[0]:.1f} | {ends[-1]:.1f} | {peak / 1e9:.2f} GB |")


def streaming(folder: Path) -> None:
    content = gzip.decompress((data.FOLDER / "text/enwiki.jsonl.gz").read_bytes())
    print("| Input | Seconds to the first step | To the last | Peak memory |\n|---|---|---|---|", flush=True)
    for times in (2, 20):
        (file := folder / "data.jsonl").write_bytes(content * times)
        alone(streamed, file)


def dealing(folder: Path) -> None:
    import padless
    from padless.batching.assignment import BatchLayout, imbalance
    from padless.planning.account import select
    from padless.planning.plan import Plan
    from padless.tasks.causal.data import DATA_SPEC

    store = padless.prepare(data.read("text/enwiki.jsonl.gz") * 9, tokenizer=data.SMOL, out=folder / "store")
    plan = Plan(select(store, DATA_SPEC.store_splitter(store, LIMIT)).selection, STEP_TOKENS, seed=0)
    steps = [plan.step(number) for number in range(plan.epoch_steps)]
    print(f"The slowest rank over the mean, in the worst of {len(steps)} steps\n")
    print("| Ranks | " + " | ".join(f"{name}: padless | in turn" for name in ATTENTION_PAR) + " |\n" + "|---" * 5 + "|")
    for ranks in (8, 32, 64, 128, 256):
        cells = []
        for layout in (BatchLayout(32768, attention_par=par) for par in ATTENTION_PAR.values()):
            cells.append(max(imbalance(step, layout, ranks) for step in steps))
            in_turn = (np.bincount(np.arange(len(step)) % ranks, layout.costs(step)) for step in steps)
            cells.append(max(costs.max() / costs.mean() for costs in in_turn))
        print(f"| {ranks} | " + " | ".join(f"{cell - 1:+.2%}" for cell in cells) + " |", flush=True)


def two_ranks(folder: Path) -> None:
    workloads.build(workloads.Workload(corpora.DOCUMENTS, step_tokens=16384, warm_steps=0), folder)
    command = ["train", "--model", folder / "model", "--data", folder / "train", "--out", folder / "run"]
    command += ["--from-scratch", "--step-tokens", 16384, "--max-length", 2048, "--keep-last", 0]
    command += ["--device", "cpu", "--precision", "fp32"]
    steps: dict[int, list[dict]] = {1: [], 2: []}
    for ranks in (1, 2, 2, 1, 1, 2):
        padless(*command, ranks=ranks)
        steps[ranks] += metrics(folder / "run")
        shutil.rmtree(folder / "run")
    speeds = {ranks: [line["tokens"] / line["seconds"] for line in lines] for ranks, lines in steps.items()}
    print("| Processes | Tokens/s (range) | Over one | Waiting for data | Loss |\n|---|---|---|---|---|")
    for ranks, found in speeds.items():
        waiting = max(line["data_seconds"] / line["seconds"] for line in steps[ranks])
        print(
            f"| {ranks} | {spread(found, '.0f')} "
            f"| {median(found) / median(speeds[1]):.2f}x | {waiting:.3%} | {steps[ranks][0]['loss']:.6f} |"
        )


def resuming(folder: Path) -> None:
    """A model so small that 100,000 real steps take minutes. Each resume is a whole command that runs one more."""
    from transformers import LlamaConfig

    store = data.store_of_lengths(data.lengths("squad_1_1_384", 100_000) // 16, folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaConfig(vocab_size=data.SMALL_VOCABULARY, **sizes).save_pretrained(folder / "tokenizer")
    command = ["train", "--model", folder / "tokenizer", "--from-scratch", "--data", store.folder, "--step-tokens", 32]
    command += ["--schedule", "constant", "--warmup-steps", 0, "--device", "cpu", "--precision", "fp32"]
    seconds: dict[int, list[float]] = {10: [], 100_000: []}
    for step in seconds:
        padless(*command, "--out", folder / str(step), "--steps", step)
    for more in (1, 2, 3):
        for step, found in seconds.items():
            found.append(padless(*command, "--out", folder / str(step), "--steps", step + more))
    print("| Resumed at step | Seconds (range) |\n|---|---|")
    for step, found in seconds.items():
        print(f"| {step:,} | {spread(found, '.2f')} |")
    waited, spent = np.sum([(line["data_seconds"], line["seconds"]) for line in metrics(folder / "100000")], axis=0)
    print(f"\nIts steps took {spent / 100:.1f} ms, and {waited / spent:.2%} of that was waiting for data.")


def main() -> None:
    parts = {"planning": planning, "dealing": dealing, "ranks": two_ranks, "resuming": resuming, "streaming": streaming}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().only:
        print(f"\n### {name}\n", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
