"""Does isolation matter? Small Llamas trained with and without it, on the same tokens, targets and steps.

Without isolation, a step's sequences are joined in their shuffled order into rows of at most the limit, with causal
attention and positions running over the whole row. Every document keeps its BOS and its end token either way.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tokenizers
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks import data
from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.batching.step import read_step
from padless.config import defaults
from padless.config.options import DataOptions, OptimizerOptions
from padless.data.encoding.tokenizer import load_tokenizer
from padless.data.preparing.prepare import prepare
from padless.data.store.store import Store
from padless.distributed.parallelize import Parallel
from padless.distributed.ranks import Ranks
from padless.models.devices import choose_device, choose_precision
from padless.models.kinds import DECODER
from padless.models.packed import step_share
from padless.models.probing.probe import probe
from padless.optim.scale import LossScale, LossScaler
from padless.optim.updater import AdamWUpdater
from padless.planning.account import select
from padless.planning.host_batch import HostBatch
from padless.planning.mixture import Mixture, Part
from padless.planning.plan import Plan
from padless.tasks.causal.task import TASK
from padless.training.step_totals import DeviceTotals

BOS, END = "<|begin_of_text|>", "<|end_of_text|>"
VOCABULARY, LIMIT, STEP_TOKENS, EPOCHS, HOLD_OUT, SEEDS = 8192, 2048, 16384, 3, 0.05, (0, 1, 2)
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}


def in_rows(mixture, sequences, layout, device):
    """Return a step as `read_step` does, but as one micro-batch whose sequences are joined into rows."""
    host = mixture.splitter.read(mixture.store, sequences)
    rows = [0]
    for length in host.lengths:
        if rows[-1] + length > LIMIT:
            rows.append(0)
        rows[-1] += length
    return [collate(HostBatch(np.array(rows), host.ids, host.labels), host.counts(), layout, device)]


def store_of(records: list[dict], folder: Path):
    trained = tokenizers.ByteLevelBPETokenizer()
    texts = (record["text"] for record in records)
    trained.train_from_iterator(texts, vocab_size=VOCABULARY, special_tokens=[BOS, END], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=END).save_pretrained(folder)
    options = DataOptions(paths=(data.write(folder / "data.jsonl", records),))
    return prepare(TASK.data, options, load_tokenizer(str(folder)), folder / "store")


def held_out_losses(folder: Path, read, seed: int) -> list[float]:
    """Train on steps that `read` makes. Return the loss of the held-out sequences alone, and joined into rows."""
    store = Store(folder)
    device = choose_device(None)
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **SIZES)).to(device)
    precision = choose_precision(None, device)
    probed = probe(model, DECODER, "Llama", precision, BatchLayout(2 * STEP_TOKENS), LIMIT, require_packed=True)
    splitter = TASK.data.store_splitter(store, LIMIT)

    training = select(store, splitter, hold_out=HOLD_OUT)
    mixture = Mixture([Part(training)])
    plan = Plan(training.selection, STEP_TOKENS, seed)
    steps = EPOCHS * plan.epoch_steps
    given = OptimizerOptions(lr=2e-3, warmup_steps=steps // 10, weight_decay=0.1)
    options = defaults.optimizer(given, TASK.optimizer_defaults, from_scratch=True, steps=steps)
    parallel = Parallel(probed.packed.train(), Ranks())
    updater = AdamWUpdater(probed.packed, options, steps, parallel)
    for number in range(steps):
        updater.start_step(number + 1)
        shares = []
        for batch in read(mixture, plan.step(number), probed.layout, device):
            loss = step_share(probed.packed(batch, TASK.loss), batch.counts)
            loss.backward()
            shares.append({"loss": loss.detach()})
        totals = DeviceTotals(parallel, shares, updater.weights, LossScaler(LossScale(), device))
        if totals.read().is_finite:
            updater.update(totals.squared_norms, scale=1.0)
        parallel.clear_gradients()

    held_out = select(store, splitter, hold_out=HOLD_OUT, held=True)
    return [mean_loss(probed, held_out, way, device) for way in (read_step, in_rows)]


@torch.no_grad()
def mean_loss(probed, held_out, read, device) -> float:
    probed.packed.eval()
    mixture = Mixture([Part(held_out)])
    plan = Plan(held_out.selection, STEP_TOKENS, seed=0)
    total = 0.0
    targets = 0
    for number in range(plan.epoch_steps):
        for batch in read(mixture, plan.step(number), probed.layout, device):
            total += probed.packed(batch, TASK.loss)["loss"].item()
            targets += len(batch.targets)
    return total / targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1, help="runs at a time; a GPU has room for all six")
    processes = parser.parse_args().processes
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(processes, get_context("forkserver")) as pool:
        store = store_of(data.dolly(chats=False), Path(folder))
        ways = {"isolated": read_step, "in rows": in_rows}
        runs = {way: [pool.submit(held_out_losses, store.folder, ways[way], seed) for seed in SEEDS] for way in ways}
        print(f"{store.manifest.ledger.tokens:,} tokens in {store.manifest.ledger.documents:,} documents\n")
        print("| Trained | Scored alone, by seed | Mean | Scored in rows, mean |\n|---|---|---|---|")
        for way, seeds in runs.items():
            alone, joined = zip(*(seed.result() for seed in seeds), strict=True)
            means = " | ".join(f"{statistics.mean(losses):.3f}" for losses in (alone, joined))
            print(f"| {way} | {', '.join(f'{loss:.3f}' for loss in alone)} | {means} |", flush=True)


if __name__ == "__main__":
    main()
