"""Does isolation matter? Small Llamas trained with and without it, on the same tokens, targets and steps.

Without isolation, a step's sequences are joined in their shuffled order into rows of at most the limit, with causal
attention and positions running over the whole row. Every document keeps its BOS and its end token either way.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tokenizers
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks import data
from padless.batching.assignment import BatchLayout
from padless.batching.micro_batch import collate
from padless.batching.prefetcher import Prefetcher
from padless.batching.step import Step
from padless.config import defaults
from padless.config.options import DataOptions, HeldOutOptions, OptimizerOptions
from padless.data.encoding.tokenizer import load_tokenizer
from padless.data.preparing.prepare import prepare
from padless.data.store.store import Store
from padless.distributed.parallelize import Parallel
from padless.distributed.ranks import Ranks
from padless.models.devices import choose_device, choose_precision
from padless.models.probing.probe import probe
from padless.optim.averaging import WeightSnapshots
from padless.optim.updater import Updater
from padless.planning.account import select
from padless.planning.host_batch import HostBatch
from padless.planning.plan import Plan
from padless.planning.splitter import Causal
from padless.training import state as loop
from padless.training.scores import score
from padless.training.validation import Validation

BOS, END = "<|begin_of_text|>", "<|end_of_text|>"
VOCABULARY, LIMIT, STEP_TOKENS, EPOCHS, HOLD_OUT, SEEDS = 8192, 2048, 16384, 3, 0.05, (0, 1, 2)
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}


@dataclass(frozen=True)
class Joined(Step):
    def __len__(self):
        return 1

    def batches(self, counts):
        rows, tokens = [0], self.objective.read(self.store, self.sequences)
        for length in tokens.lengths:
            if rows[-1] + length > LIMIT:
                rows.append(0)
            rows[-1] += length
        yield collate(HostBatch(np.array(rows), tokens.ids, tokens.labels), counts, self.layout, self.device)


def store_of(records: list[dict], folder: Path):
    trained = tokenizers.ByteLevelBPETokenizer()
    texts = (record["text"] for record in records)
    trained.train_from_iterator(texts, vocab_size=VOCABULARY, special_tokens=[BOS, END], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=END).save_pretrained(folder)
    options = DataOptions(paths=(data.write(folder / "data.jsonl", records),))
    return prepare(options, load_tokenizer(str(folder)), folder / "store")


def held_out_losses(folder: Path, kind: type[Step], seed: int) -> list[float]:
    """Of each held-out sequence alone, and of the same sequences joined into rows."""
    store, device = Store(folder), choose_device(None)
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **SIZES)).to(device)
    probed = probe(
        model, "Llama", choose_precision(None, device), BatchLayout(2 * STEP_TOKENS), LIMIT, require_packed=True
    )
    plan = Plan(select(store, LIMIT, hold_out=HOLD_OUT).selection, STEP_TOKENS, seed)
    steps = EPOCHS * plan.epoch_steps
    options = OptimizerOptions(lr=2e-3, warmup_steps=steps // 10, weight_decay=0.1)
    parallel, objective = Parallel(probed.network, Ranks()), Causal(LIMIT, store.manifest.start_id)
    events = loop.train(
        parallel,
        Updater(model, defaults.optimizer(options, from_scratch=True, steps=steps), steps, parallel),
        loop.TrainerState(),
        Prefetcher(kind(store, objective, plan.step(number), probed.layout, device) for number in range(steps)),
        seed=seed,
        validation=Validation(HeldOutOptions(), options, parallel, WeightSnapshots(model, (), None), []),
    )
    list(events)
    held = Plan(select(store, LIMIT, hold_out=HOLD_OUT, held=True).selection, STEP_TOKENS, seed=0)
    return [
        score(
            probed.network,
            Prefetcher(way(store, objective, held.step(n), probed.layout, device) for n in range(held.epoch_steps)),
        ).loss
        for way in (Step, Joined)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1, help="runs at a time; a GPU has room for all six")
    processes = parser.parse_args().processes
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(processes, get_context("forkserver")) as pool:
        store = store_of(data.dolly(chats=False), Path(folder))
        ways = {"isolated": Step, "in rows": Joined}
        runs = {way: [pool.submit(held_out_losses, store.folder, ways[way], seed) for seed in SEEDS] for way in ways}
        print(f"{store.manifest.ledger.tokens:,} tokens in {store.manifest.ledger.documents:,} documents\n")
        print("| Trained | Scored alone, by seed | Mean | Scored in rows, mean |\n|---|---|---|---|")
        for way, seeds in runs.items():
            alone, joined = zip(*(seed.result() for seed in seeds), strict=True)
            means = " | ".join(f"{statistics.mean(losses):.3f}" for losses in (alone, joined))
            print(f"| {way} | {', '.join(f'{loss:.3f}' for loss in alone)} | {means} |", flush=True)


if __name__ == "__main__":
    main()
