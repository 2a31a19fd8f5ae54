"""What LAMB and THOR cost beside AdamW, which of the three trains a small BERT best, and what Muon saves."""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import architectures, data, jobs, workloads
from benchmarks.machine import Machine
from padless.cli.tuning import tune_process

RATES = {"adamw": (3e-4, 1e-3, 3e-3), "lamb": (3e-3, 1e-2, 3e-2), "thor": (2e-2, 1e-1, 5e-1)}
SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}
STEPS, STEP_TOKENS, MAX_LENGTH, VOCABULARY, SCORES = 500, 4096, 32, 4096, 4
MUON_RATES = {"adamw": (3e-4, 1e-3, 3e-3), "muon": (3e-3, 1e-2, 3e-2)}
LLAMA = {"num_hidden_layers": 3, "hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 384}
LLAMA_STEPS, LLAMA_STEP_TOKENS, LLAMA_VOCABULARY, SCORE_EVERY = 200, 2048, 2048, 10


def step_costs() -> None:
    """`optimizer.step` alone, in turns."""
    import torch
    import transformers

    from padless.config import defaults
    from padless.config.options import OptimizerOptions
    from padless.distributed.parallelize import Parallel
    from padless.distributed.ranks import Ranks
    from padless.models.devices import choose_device
    from padless.models.packed import PackedModel
    from padless.optim.updater import AdamWUpdater, LambUpdater
    from padless.tasks.registry import find_task

    device = choose_device(None)
    task = find_task("masked")
    print("| Model | Fused AdamW | LAMB | Ratio |\n|---|---|---|---|")
    for title, sizes in {"4 layers of 512": architectures.SMALL_BERT.sizes, "bert-base": {}}.items():
        model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).to(device)
        packed = PackedModel(model, task.model_kinds[0], rule=None)
        seconds = {}
        for name, updater in {"adamw": AdamWUpdater, "lamb": LambUpdater}.items():
            options = defaults.optimizer(
                OptimizerOptions(name=name), task.optimizer_defaults, from_scratch=True, steps=1
            )
            seconds[updater(packed, options, 1, Parallel(packed, Ranks())).optimizer] = []
        gradients = [torch.randn_like(weight) for weight in model.parameters()]
        for optimizer, times in [*seconds.items()] * 15:
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight.grad = gradient.clone()
            weight.grad.sum().item()  # Waits for a GPU.
            began = time.perf_counter()
            optimizer.step()
            weight.sum().item()
            times.append(time.perf_counter() - began)
        adamw, lamb = map(median, seconds.values())
        print(f"| {title} | {adamw * 1e3:.1f} ms | {lamb * 1e3:.1f} ms | {lamb / adamw:.2f} |", flush=True)


def trained(options: dict) -> tuple[list[dict], list[dict]]:
    """A run's steps and its held-out scores."""
    tune_process(None)
    import padless

    with tempfile.TemporaryDirectory() as out:
        done = padless.train(task="masked", out=out, keep_last=0, precision="fp32", **options)
        return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()], done.evaluations


def seconds_in_turns(options: dict, barrier, is_second: bool) -> list[float]:
    """Return the seconds of each step of one of two runs, each of which waits at `barrier` while the other works."""
    tune_process(None)
    import padless

    seconds = []

    class InTurns(padless.Callback):
        def on_train_begin(self, trainer):
            barrier.wait()  # Both are ready.
            if is_second:
                barrier.wait()

        def on_step_end(self, trainer, metrics):
            seconds.append(metrics["seconds"])
            barrier.wait()  # The other's step begins,
            if not is_second or trainer.step < trainer.total_steps:
                barrier.wait()  # and has ended.

    try:
        padless.Trainer(callbacks=[InTurns()], **options).fit()
    except BaseException:
        barrier.abort()
        raise
    return seconds


def step_seconds(first: dict, second: dict) -> list[list[float]]:
    """Return the seconds of each step of two runs that take their steps in turns."""
    context = multiprocessing.get_context("forkserver")
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        barrier = manager.Barrier(2)
        return list(pool.map(seconds_in_turns, (first, second), (barrier, barrier), (False, True)))


def thor_cost(folder: Path) -> None:
    """Two runs take their steps in turns. THOR refreshes in every other one, so that both kinds are timed."""
    workloads.build(replace(jobs.MASKED, timed_steps=8), folder)
    shared = {"task": "masked", "model": folder / "model", "data": folder / "train", "step_tokens": 4096, "epochs": 1}
    shared |= {"from_scratch": True, "keep_last": 0, "precision": "fp32"}
    with_adamw = shared | {"out": folder / "adamw"}
    with_thor = shared | {"out": folder / "thor", "optimizer": "thor", "refresh_every": 2}
    ratios = [thor / adamw for adamw, thor in zip(*step_seconds(with_adamw, with_thor), strict=True)]
    plain, refreshing = median(ratios[1::2]), median(ratios[2::2])
    print(
        f"\nA step of THOR takes {plain:.3f} times AdamW's, and {refreshing:.3f} times where it refreshes: "
        f"{(99 * plain + refreshing) / 100 - 1:+.1%} at an interval of 100.\n",
        flush=True,
    )


def comparison(folder: Path) -> None:
    from padless.cli.main import main

    file = str(data.FOLDER / "text/enwiki.jsonl.gz")
    flags = f"--kind wordpiece --lower-case --vocab-size {VOCABULARY}".split()
    main(["tokenizer", "train", "--data", file, "--out", str(folder / "words"), *flags])
    shared = {"model": "bert-base", "model_config": SMALL, "tokenizer": folder / "words", "data": file}
    shared |= {"steps": STEPS, "step_tokens": STEP_TOKENS, "max_length": MAX_LENGTH, "cache_dir": folder, "dropout": 0}
    shared |= {"eval_fraction": 0.02, "eval_every": STEPS // SCORES}
    marks = range(STEPS // SCORES, STEPS + 1, STEPS // SCORES)
    print(f"\n| Optimizer | Rate | {' | '.join(f'Step {mark}' for mark in marks)} |\n{'|---' * (2 + SCORES)}|")
    for name, rate in ((name, rates[n]) for n in range(3) for name, rates in RATES.items()):
        steps, scores = Machine("cpu").apart(trained, shared | {"optimizer": name, "lr": rate})
        cells = (f"{s['loss']:.3f} ({sum(step['seconds'] for step in steps[: s['step']]):.0f} s)" for s in scores[1:])
        print(f"| {name} | {rate:g} | {' | '.join(cells)} |", flush=True)


def small_llama(folder: Path) -> dict:
    """Return the options that train a small Llama from scratch on Dolly, with a vocabulary of its own."""
    import tokenizers
    import transformers

    records = data.dolly(chats=False)
    backend = tokenizers.ByteLevelBPETokenizer()
    texts = (record["text"] for record in records)
    backend.train_from_iterator(texts, LLAMA_VOCABULARY, special_tokens=["</s>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder / "llama")
    config = transformers.LlamaConfig(vocab_size=LLAMA_VOCABULARY, bos_token_id=None, eos_token_id=0, **LLAMA)
    config.save_pretrained(folder / "llama")
    options = {"model": folder / "llama", "from_scratch": True, "data": data.write(folder / "dolly.jsonl", records)}
    options |= {"steps": LLAMA_STEPS, "step_tokens": LLAMA_STEP_TOKENS, "max_length": 256, "warmup_steps": 20}
    return options | {"cache_dir": folder, "keep_last": 0, "precision": "fp32"}


def run_to_goal(options: dict, goal: float | None) -> tuple[float, int | None, float]:
    """Return a run's final held-out loss, its first scored step at or below `goal`, and its CPU seconds a step."""
    tune_process(None)
    import padless

    class Watch(padless.Callback):
        def on_train_begin(self, trainer):
            self.reached = None
            self.cpu_seconds = []
            self.began = time.process_time()

        def on_step_end(self, trainer, metrics):
            self.cpu_seconds.append(time.process_time() - self.began)
            is_due = goal and not self.reached and metrics["step"] % SCORE_EVERY == 0
            if is_due and trainer.evaluate()["loss"] <= goal:
                self.reached = metrics["step"]
            self.began = time.process_time()

    watch = Watch()
    with tempfile.TemporaryDirectory() as out:
        done = padless.Trainer(out=out, eval_fraction=0.01, callbacks=[watch], **options).fit()
    return done.evaluations[-1]["loss"], watch.reached, median(watch.cpu_seconds)


def muon_steps(options: dict) -> None:
    """Both have the schedule of the whole run, so Muon must pass AdamW's final loss before its own rate has fallen."""
    print(f"\n| Optimizer | Rate | Loss at step {LLAMA_STEPS} | Steps to AdamW's best | CPU seconds a step |")
    print("|---" * 5 + "|")
    adamw_losses = []
    for name, rates in MUON_RATES.items():
        goal = min(adamw_losses, default=None)
        for rate in rates:
            loss, reached, seconds = Machine("cpu").apart(run_to_goal, options | {"optimizer": name, "lr": rate}, goal)
            print(f"| {name} | {rate:g} | {loss:.3f} | {reached or ''} | {seconds:.3f} |", flush=True)
            if name == "adamw":
                adamw_losses.append(loss)


def muon_cost(options: dict, folder: Path) -> None:
    runs = [options | {"optimizer": name, "out": folder / f"llama-{name}", "steps": 20} for name in MUON_RATES]
    adamw, muon = map(median, step_seconds(*runs))
    print(f"\nA step takes {adamw:.3f} s with AdamW and {muon:.3f} s with Muon: {muon / adamw:.3f} times as long.")


def main() -> None:
    parts = ("lamb", "thor", "loss", "muon-steps", "muon-cost")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    only = parser.parse_args().only
    tune_process(None)
    with tempfile.TemporaryDirectory() as scratch:
        if "lamb" in only:
            step_costs()
        if "thor" in only:
            thor_cost(Path(scratch))
        if "loss" in only:
            comparison(Path(scratch))
        if "muon-steps" in only:
            muon_steps(small_llama(Path(scratch)))
        if "muon-cost" in only:
            muon_cost(small_llama(Path(scratch)), Path(scratch))


if __name__ == "__main__":
    main()
