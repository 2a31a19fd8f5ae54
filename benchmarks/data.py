"""Real data, for benchmarks and slow tests. docs/how-to/development.md says where each file comes from."""

import gzip
import json
import os
import random
from collections.abc import Iterable
from pathlib import Path

import numpy as np

VARIABLE = "PADLESS_DATA"
FOLDER = Path(os.environ.get(VARIABLE, "data")).absolute()
SMOL, SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"
SMALL_VOCABULARY = 64


def read(name: str) -> list[dict]:
    file = FOLDER / name
    if not file.is_file():
        raise FileNotFoundError(
            f"{file} is missing. Point {VARIABLE} at the folder described in docs/how-to/development.md."
        )
    with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as lines:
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


def lengths(name: str, count: int | None = None) -> np.ndarray:
    """Of a histogram in lengths/: all its items, shuffled, or so many drawn from it."""
    sizes, counts = np.loadtxt(FOLDER / "lengths" / f"{name}.csv", np.int64, delimiter=",", skiprows=1).T
    draws = np.random.default_rng(0)
    return draws.choice(sizes, count, p=counts / counts.sum()) if count else draws.permutation(sizes.repeat(counts))


def store_of_lengths(sizes: np.ndarray, folder: Path):
    """Return a store of documents of random ids."""
    draws = np.random.default_rng(0)
    return store_of_ids((draws.integers(SMALL_VOCABULARY, size=max(2, size)) for size in sizes), folder)


def store_of_ids(documents: Iterable[np.ndarray], folder: Path):
    """Return a store of documents whose ids are below `SMALL_VOCABULARY`. Its tokenizer is in `folder`/tokenizer."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    import padless

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(SMALL_VOCABULARY)}, "1"))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="0").save_pretrained(folder / "tokenizer")
    records = ({"input_ids": ids.tolist()} for ids in documents)
    return padless.prepare(records, tokenizer=folder / "tokenizer", out=folder / "store")
