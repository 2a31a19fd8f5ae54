"""Real data, for benchmarks and slow tests. docs/development.md says where each file comes from."""

import gzip
import json
import os
import random
from pathlib import Path

VARIABLE = "PADLESS_DATA"
FOLDER = Path(os.environ.get(VARIABLE, "data")).absolute()
SMOL, SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


def read(name: str) -> list[dict]:
    file = FOLDER / name
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing. Point {VARIABLE} at the folder described in docs/development.md.")
    with gzip.open(file) as lines:
        return [json.loads(line) for line in lines]


def dolly(*, chats: bool) -> list[dict]:
    """Shuffled, as `text` or as `messages`."""
    records = read("chat/dolly.jsonl.gz")
    random.Random(0).shuffle(records)
    pairs = [("\n\n".join(filter(None, (r["instruction"], r["context"]))), r["response"]) for r in records]
    if not chats:
        return [{"text": f"{question}\n\n{answer}"} for question, answer in pairs]
    return [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs]


def write(file: Path, records: list[dict]) -> str:
    file.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(file)
