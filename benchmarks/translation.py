"""padless, Sockeye and Marian on Multi30k: the same pieces, model, dropout, schedule and tokens in an update.

Each peer is installed into a folder of its own, and races with its fastest setting on a tenth of the data.
"""

import argparse
import gzip
import json
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import median

import sacrebleu
import sentencepiece

from benchmarks import data, headlines
from benchmarks.rounds import spread, turns
from padless.tasks.translation.sides import joined
from padless.tasks.translation.vocabularies import learn_pieces

PACKAGES = {"sockeye": ["sockeye==3.1.34"], "marian": ["pymarian==1.12.42", "tqdm", "requests"]}
VOCABULARY, STEP_TOKENS, RATE, WARMUP, BEAM, TRIAL_LINES = 8000, 2048, 2e-3, 300, 4, 2900
# What the `padless` command sets for itself: huge pages, and freed memory kept for reuse.
ALLOCATOR = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}
SETTINGS = {
    "padless": [""],
    "sockeye": [
        f"--batch-size {STEP_TOKENS // n} --update-interval {n} --bucket-width {width}"
        for n, width in ((1, 8), (1, 4), (3, 4))
    ],
    "marian": [f"--cpu-threads {threads}" for threads in sorted({1, os.cpu_count()})],
}


def run(command: str, folder: Path, peers: Path, tool: str = "", **environment: str) -> str:
    environment |= {"PYTHONPATH": str(peers / tool), **ALLOCATOR} if tool in PACKAGES else {}
    done = subprocess.run(
        [sys.executable, *shlex.split(command)],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{command}\n{done.stderr[-3000:]}")
    return done.stdout + done.stderr


def padless(folder: Path, peers: Path, name: str, epochs: int, setting: str) -> tuple[float, float, int]:
    """Like the next two: the seconds of preparing and of training, and the updates. The model stays in `out`."""
    began = time.perf_counter()
    run(
        f"-m padless prepare --task translation --source {name}.en --target {name}.de --pretokenized --out store "
        "--cache-dir cache",
        folder,
        peers,
    )
    prepared = time.perf_counter() - began
    run(
        "-m padless train --task translation --model transformer-tiny --model-config normalize_before=true --data "
        "store "
        f"--out out --step-tokens {STEP_TOKENS} --epochs {epochs} --lr {RATE} --warmup-steps {WARMUP} --weight-decay 0 "
        f"--label-smoothing 0.1 --clip-norm 0 --device cpu --precision fp32 --keep-last 0 {setting}",
        folder,
        peers,
    )
    steps = [json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()]
    return prepared, sum(step["seconds"] for step in steps), len(steps)


def sockeye(folder: Path, peers: Path, name: str, epochs: int, setting: str) -> tuple[float, float, int]:
    began, width = time.perf_counter(), setting[setting.index("--bucket-width") :]
    run(
        f"-m sockeye.prepare_data -s {name}.en -t {name}.de -o store --shared-vocab --max-seq-len 127 {width}",
        folder,
        peers,
        "sockeye",
    )
    prepared = time.perf_counter() - began
    log = run(
        "-m sockeye.train -d store -o out -vs few.en -vt few.de --shared-vocab --use-cpu --num-layers 3 "
        "--transformer-model-size 256 --transformer-attention-heads 4 --transformer-feed-forward-num-hidden 1024 "
        f"--learning-rate-scheduler-type inv-sqrt-decay --learning-rate-warmup {WARMUP} --optimizer-betas 0.9:0.98 "
        f"--initial-learning-rate {RATE * math.sqrt(WARMUP)} --max-num-epochs {epochs} --checkpoint-interval 999999 "
        f"--decode-and-evaluate 0 --max-seq-len 127 {setting}",
        folder,
        peers,
        "sockeye",
    )
    updates, seconds = re.search(r"Checkpoint \[1\]\s+Updates=(\d+).*Time-cost=([\d.]+)", log).groups()
    return prepared, float(seconds), int(updates)


def marian(folder: Path, peers: Path, name: str, epochs: int, setting: str) -> tuple[float, float, int]:
    """It reads its text as it trains, so has nothing to prepare."""
    flags = (
        f"--type transformer --model out.npz --train-sets {name}.en {name}.de --vocabs v.yml v.yml --max-length 128 "
        "--dim-emb 256 --enc-depth 3 --dec-depth 3 --transformer-heads 4 --transformer-dim-ffn 1024 "
        "--tied-embeddings-all "
        "--transformer-ffn-activation relu --transformer-preprocess n --transformer-postprocess da "
        "--transformer-postprocess-top n --transformer-dropout 0.1 --transformer-dropout-attention 0.1 "
        f"--transformer-dropout-ffn 0.1 --label-smoothing 0.1 --learn-rate {RATE} --lr-warmup {WARMUP} "
        f"--lr-decay-inv-sqrt {WARMUP} --optimizer-params 0.9 0.98 1e-8 --clip-norm 0 --cost-type ce-mean-words "
        "--sync-sgd "
        f"--mini-batch-words {STEP_TOKENS} --maxi-batch 1000 --after-epochs {epochs} --disp-freq 1 --seed 1 {setting}"
    )
    threads = str(max(1, os.cpu_count() // int(setting.split()[-1])))  # Its own threads each hold a copy of the model.
    code = shlex.quote(f"import pymarian; pymarian.Trainer({flags!r}).train()")
    huge_pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # It has no torch to ask for them.
    log = run(f"-c {code}", folder, peers, "marian", OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads, **huge_pages)
    first, last = (
        datetime.fromisoformat(re.search(rf"\[(.{{19}})\] Training {word}", log)[1]) for word in ("started", "finished")
    )
    return 0.0, (last - first).total_seconds(), int(re.findall(r"Up\. (\d+)", log)[-1])


def bleu(tool: str, folder: Path, peers: Path) -> str:
    commands = {
        "padless": f"-m padless translate test.en --model out/model --out test.out --beam-size {BEAM}",
        "sockeye": f"-m sockeye.translate -m out -i test.en -o test.out --use-cpu --beam-size {BEAM} --batch-size 32",
    }
    run(commands[tool], folder, peers, tool)
    texts = [joined(line) for line in (folder / "test.out").read_text().splitlines()]
    return f"{sacrebleu.corpus_bleu(texts, [lines_of('test2016.de')]).score:.1f}"


def lines_of(name: str) -> list[str]:
    content = (data.FOLDER / f"parallel/multi30k.{name}").read_bytes()
    return (gzip.decompress(content) if name.endswith(".gz") else content).decode().splitlines()


def split_texts() -> dict[str, str]:
    train = {side: lines_of(f"train.{side}.gz") for side in ("en", "de")}
    every = train["en"] + train["de"]
    pieces = sentencepiece.SentencePieceProcessor(model_proto=learn_pieces(every, set().union(*every), VOCABULARY))
    sets = {f"test.{side}": lines_of(f"test2016.{side}") for side in train}
    for side, lines in train.items():
        sets |= {f"train.{side}": lines, f"trial.{side}": lines[:TRIAL_LINES], f"few.{side}": lines[:8]}
    return {
        name: "".join(" ".join(" ".join(line).split()) + "\n" for line in pieces.encode(lines, out_type=str))
        for name, lines in sets.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of one epoch each, in alternating order")
    parser.add_argument("--epochs", type=int, default=4, help="of one more run, untimed, for BLEU; 0 leaves it out")
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--peers", type=Path, default=Path(".venv/peers"), help="where they are installed")
    arguments = parser.parse_args()
    peers, texts = arguments.peers.absolute(), split_texts()
    for tool in (tool for tool in arguments.only if tool in PACKAGES and not (peers / tool).exists()):
        run(
            f"-m pip install --no-deps --target {shlex.quote(str(peers / tool))} {' '.join(PACKAGES[tool])}",
            Path(),
            peers,
        )

    def trained(tool: str, name: str, epochs: int, setting: str, scored: bool = False) -> tuple:
        with tempfile.TemporaryDirectory() as scratch:
            for file, text in texts.items():
                Path(scratch, file).write_text(text)
            found = globals()[tool](Path(scratch), peers, name, epochs, setting)
            print(f"  {tool}, {name}, {epochs} epochs, {setting}: {found}", file=sys.stderr, flush=True)
            return *found, bleu(tool, Path(scratch), peers) if scored else ""

    def fastest(tool: str) -> str:
        tried = SETTINGS[tool]
        return min(tried, key=lambda one: trained(tool, "trial", 1, one)[1]) if tried[1:] else tried[0]

    chosen = {tool: fastest(tool) for tool in arguments.only}
    results: dict[str, list[tuple]] = {tool: [] for tool in chosen}
    for order in turns(chosen, arguments.rounds):
        for tool in order:
            results[tool].append(trained(tool, "train", 1, chosen[tool]))

    targets = len(texts["train.de"].split()) + texts["train.de"].count("\n")
    print(f"{targets:,} target tokens an epoch\n")
    print(
        "| Trainer | Setting | Preparing | An epoch (range) | Target tokens/s | Updates | BLEU |\n" + "|---" * 7 + "|"
    )
    speeds = {}
    for tool, setting in chosen.items():
        prepared, seconds, updates, _ = zip(*results[tool], strict=True)
        scored = arguments.epochs and tool != "marian"
        score = trained(tool, "train", arguments.epochs, setting, scored=True)[-1] if scored else ""
        speed = speeds[tool.capitalize() if tool in PACKAGES else tool] = targets / median(seconds)
        epoch = f"{spread(seconds, '.0f')} s | {speed:,.0f} | {median(updates)}"
        print(f"| {tool} | `{setting}` | {median(prepared):.0f} s | {epoch} | {score} |", flush=True)
    if "padless" in speeds:
        headlines.record("translation", speeds)


if __name__ == "__main__":
    main()
