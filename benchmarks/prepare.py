"""`padless prepare` against a bare tokenizer loop and `datasets.map`: whole commands, start-up included."""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks import data, headlines
from benchmarks.rounds import spread, turns

SOURCE = "text/enwiki.jsonl.gz"
OURS, BARE, MAP = "padless", "`encode_batch_fast` loop", "`datasets.map`"


def bare_loop(file: str, tokenizer: str, batch: str) -> int:
    """Reads and tokenizes, and stores nothing. It loads a tokenizer.json, the quickest start there is."""
    from itertools import islice

    from tokenizers import Tokenizer

    backend, tokens = Tokenizer.from_file(tokenizer), 0
    with Path(file).open("rb") as lines:
        while texts := [json.loads(line)["text"] for line in islice(lines, int(batch))]:
            tokens += sum(len(found) + 1 for found in backend.encode_batch_fast(texts, add_special_tokens=False))
    return tokens


def datasets_map(file: str, tokenizer: str, processes: str, cache: str) -> int:
    """With the backend's fastest call and 32-bit ids, and without importing transformers or torch."""
    os.environ["USE_TORCH"] = "0"
    import datasets
    import pyarrow.compute
    from tokenizers import Tokenizer

    backend = Tokenizer.from_file(tokenizer)
    records = datasets.Dataset.from_json(file, cache_dir=cache)
    mapped = records.map(
        lambda rows: {
            "ids": [found.ids for found in backend.encode_batch_fast(rows["text"], add_special_tokens=False)]
        },
        batched=True,
        num_proc=int(processes) or None,
        remove_columns=records.column_names,
        features=datasets.Features({"ids": datasets.List(datasets.Value("int32"))}),
    )
    return pyarrow.compute.sum(pyarrow.compute.list_value_length(mapped.data["ids"])).as_py() + len(mapped)


def timed(command: list) -> dict:
    """Memory is the peak of the sum over all its processes, with shared pages counted once (PSS)."""
    import psutil

    began, memory = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    while True:
        with suppress(psutil.TimeoutExpired):
            process.wait(0.25)
            break
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            memory = max(memory, sum(getattr(m := p.memory_full_info(), "pss", m.rss) for p in family))
    return {"seconds": time.perf_counter() - began, "memory": memory, **json.loads(process.stdout.read())}


def ours(file: Path, tokenizer: str, *flags) -> dict:
    out = file.with_name("store")
    shutil.rmtree(out, ignore_errors=True)
    return timed(["-m", "padless", "prepare", "--data", file, "--tokenizer", tokenizer, "--out", out, "--json", *flags])


def peer(function, *arguments) -> dict:
    code = f"import sys; from benchmarks.prepare import {function.__name__} as run; "
    return timed(["-c", code + """print('{"tokens": %d}' % run(*sys.argv[1:]))""", *arguments])


def repeated(file: Path, content: bytes, megabytes: int) -> Path:
    with file.open("wb") as stream:
        while stream.tell() < megabytes * 10**6:
            room = megabytes * 10**6 - stream.tell()
            stream.write(content[: content.find(b"\n", room) + 1 or None])
    return file


def row(name: str, setting: str, runs: list[dict], size: int, our_seconds: float) -> str:
    speeds, seconds = [size / 1e6 / run["seconds"] for run in runs], median(run["seconds"] for run in runs)
    return (
        f"| {name} | {setting} | {spread(speeds, '.1f')} "
        f"| {seconds / our_seconds:.2f}x | {median(run['memory'] for run in runs) / 1e9:.2f} GB "
        f"| {runs[0]['tokens']:,} |"
    )


def race(file: Path, tokenizer: str, rounds: int) -> list[str]:
    """A peer runs each of its settings in the first round, and its fastest in the others."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(tokenizer).backend_tokenizer.save(str(backend := file.with_name("backend.json")))

    def mapped(processes):
        with tempfile.TemporaryDirectory(dir=file.parent) as cache:
            return peer(datasets_map, file, backend, processes, cache)

    field = {
        OURS: {"": lambda: ours(file, tokenizer)},
        BARE: {f"batches of {n}": lambda n=n: peer(bare_loop, file, backend, n) for n in (128, 1000)},
        MAP: {f"num_proc {n or None}": lambda n=n: mapped(n) for n in (0, os.cpu_count())},
    }
    results: dict[str, list[dict]] = {name: [] for name in field}
    for order in turns(field, rounds):
        for name in order:
            tried = {setting: run() for setting, run in field[name].items()}
            for setting, result in tried.items():
                print(f"  {name} {setting}: {result['seconds']:.1f} s", file=sys.stderr, flush=True)
            best = min(tried, key=lambda setting: tried[setting]["seconds"])
            field[name] = {best: field[name][best]}
            results[name].append(tried[best])
    our_seconds, size = median(run["seconds"] for run in results[OURS]), file.stat().st_size
    medians = {
        key: {name: median(run[key] for run in runs) for name, runs in results.items()} for key in ("seconds", "memory")
    }
    headlines.record("prepare", {name: 1 / seconds for name, seconds in medians["seconds"].items()}, medians["memory"])
    head = ["| Tool | Setting | MB/s (range) | padless is | Peak memory | Tokens |", "|---|---|---|---|---|---|"]
    return head + [row(name, *field[name], runs, size, our_seconds) for name, runs in results.items()]


def scaling(folder: Path, content: bytes, tokenizer: str, megabytes: int) -> list[str]:
    text = "\n".join(json.loads(line)["text"] for line in content.splitlines())
    (folder / "one.txt").write_text((text * 3)[: 50 * 10**6], encoding="utf-8")
    for number in range(100_000):
        (file := folder / "many" / f"{number // 1000}" / f"{number}.txt").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text[(start := number * 2000 % (len(text) - 2000)) : start + 2000], encoding="utf-8")
    sizes = (megabytes // 10, megabytes, megabytes * 10)
    cases = {f"{size:,} MB of JSONL": repeated(folder / f"{size}.jsonl", content, size) for size in sizes}
    cases |= {"100,000 files of 2,000 characters": folder / "many", "One document of 50 MB": folder / "one.txt"}
    lines = ["| Input | Seconds | Peak memory |", "|---|---|---|"]
    for name, file in cases.items():
        result = ours(file, tokenizer)
        lines.append(f"| {name} | {result['seconds']:.1f} | {result['memory'] / 1e9:.2f} GB |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=data.SMOL)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=["race", "scaling"], default=["race", "scaling"])
    arguments = parser.parse_args()
    content = gzip.decompress((data.FOLDER / SOURCE).read_bytes())
    with tempfile.TemporaryDirectory() as scratch:
        print(f"\n### prepare: {SOURCE} repeated to {arguments.megabytes} MB, {arguments.tokenizer}\n", flush=True)
        if "race" in arguments.only:
            file = repeated(Path(scratch, "data.jsonl"), content, arguments.megabytes)
            print("\n".join(race(file, arguments.tokenizer, arguments.rounds)), end="\n\n", flush=True)
        if "scaling" in arguments.only:
            print("\n".join(scaling(Path(scratch), content, arguments.tokenizer, arguments.megabytes)))


if __name__ == "__main__":
    main()
