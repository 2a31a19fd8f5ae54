"""Who races, and one measured run of a contender. Each run has a process of its own."""

import gc
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks import peers, rollouts, trl_peers
from benchmarks.runs import Clock, Run, Setting
from benchmarks.workloads import NO_LABEL, WEIGHT_DECAY, Sequence, Workload, read_held_out
from padless.cli.tuning import tune_process


@dataclass(frozen=True)
class Contender:
    name: str  # On the command line.
    title: str
    train: Callable[[Run], None]
    is_peer: bool = True


@dataclass(frozen=True)
class Result:
    tokens: int
    computed_tokens: int
    seconds: float
    peak_bytes: int
    busy_seconds: float
    loss: float  # On the held-out sequences, after training.

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class _Finished(Exception):
    """Ends `fit` before it saves the model."""


def _follow_steps(padless_run, clock: Clock) -> None:
    """Tell the clock of each step's end. `on_step_end` would, but it makes the host wait for a GPU after every step."""
    start_step = padless_run.updater.start_step

    def start_next_step(number: int, *others) -> None:
        if number > clock.steps + 1:  # Neither the first step, nor one that is run again.
            clock.step_ended()
        start_step(number, *others)

    def finish() -> None:
        clock.step_ended()
        raise _Finished

    padless_run.updater.start_step = start_next_step
    padless_run.save_models = finish


def _padless(run: Run, *, share_prefixes: bool) -> None:
    import padless
    from padless.training.precomputing import Precomputer

    class Ticking(padless.Callback):
        def on_train_begin(self, trainer):
            assert trainer.run.config.machine.compile == bool(run.setting.compile), trainer.run.model.probe
            assert trainer.total_steps == run.workload.steps
            _follow_steps(trainer.run, run.clock)
            run.clock.train_began()

    workload = run.workload
    trainer = padless.Trainer(
        run.model,
        run.store,
        task=workload.task,
        tokenizer=run.tokenizer_folder,
        callbacks=[Ticking()],
        out=run.out,
        max_length=workload.max_length,
        step_tokens=None if workload.step_examples else workload.step_tokens,
        step_examples=workload.step_examples,
        teacher=str(run.teacher_folder) if workload.teacher else None,
        cache_dir=run.out.parent / "cache",  # So that no reference is found there.
        epochs=1,
        lr=workload.lr,
        weight_decay=WEIGHT_DECAY,
        schedule="constant",
        warmup_steps=0,
        keep_last=0,
        device=run.device,
        precision=run.setting.precision,
        compile=bool(run.setting.compile),
        share_prefixes=share_prefixes,
        micro_tokens=workload.step_tokens if workload.is_tiny else None,
    )
    timed_reference = run.clock.adding()(Precomputer._computed)
    with suppress(_Finished), mock.patch.object(Precomputer, "_computed", timed_reference):
        trainer.fit()
    lines = (run.out / "metrics.jsonl").read_text().splitlines()
    timed = [json.loads(line) for line in lines[workload.timed]]
    run.clock.tokens = sum(metrics["tokens"] for metrics in timed)
    run.clock.computed_tokens = sum(metrics["computed_tokens"] for metrics in timed)


PADLESS = Contender("padless", "padless", partial(_padless, share_prefixes=True), is_peer=False)
UNSHARED = Contender("unshared", "padless, not sharing", partial(_padless, share_prefixes=False), is_peer=False)
LOGPROBS = replace(PADLESS, train=partial(rollouts.through_logprobs, share_prefixes=True))
UNSHARED_LOGPROBS = replace(UNSHARED, train=partial(rollouts.through_logprobs, share_prefixes=False))
FLATTENING = Contender("flattening", "Trainer, flattening", peers.flattening)
STOCK = Contender("stock", "Trainer, flattening, with torch's own products", peers.flattening_by_torchs_products)
MERGED = Contender("merged", "Trainer, the calls merged by hand", peers.merged)
GROUPED = Contender("grouped", "Trainer, length-grouped", peers.grouped)
PADDING = Contender("padding", "Trainer, plain padding", peers.padding)
TRL = Contender("trl", "TRL, packing", peers.trl_packing)
DPO = Contender("dpo", "TRL's DPOTrainer", partial(trl_peers.dpo, precompute=False))
PRECOMPUTED_DPO = Contender("precomputed", "DPOTrainer, reference precomputed", partial(trl_peers.dpo, precompute=True))
REWARD = Contender("reward", "TRL's RewardTrainer", trl_peers.reward)
GKD = Contender("gkd", "TRL's GKDTrainer", trl_peers.gkd)
CHUNKED = Contender("chunked", "TRL's DistillationTrainer, given the answers", trl_peers.chunked_distillation)
PLAIN = Contender("plain", "transformers, a plain loop", rollouts.through_transformers)


def measure(contender: Contender, setting: Setting, workload: Workload, folder: Path, device: str) -> Result:
    """Train on what `workloads.build` wrote. Every contender gets the settings that `padless` makes for its process."""
    tune_process(device)
    import torch

    from padless.models.devices import borrowed

    model = _model(workload, setting.precision, device)

    def train(workload: Workload, store: str) -> Clock:
        clock = Clock(workload, device)
        with tempfile.TemporaryDirectory() as out, borrowed(torch.device(device)):
            contender.train(Run(workload, setting, device, model, folder / store, Path(out) / "run", clock))
        gc.collect()  # The optimizer's state must not count twice.
        return clock

    if not workload.warm_steps:
        train(workload.warm_up(), "warm-up")
    clock = train(workload, "train")
    held_out_loss = _pair_loss if workload.task == "reward" else _mean_loss
    model.eval()
    autocast = torch.autocast(device, torch.bfloat16, enabled=setting.precision == "bf16")
    with torch.no_grad(), autocast, torch.compiler.set_stance("force_eager"):
        loss = held_out_loss(model, read_held_out(workload.task, folder))
    return Result(clock.tokens, clock.computed_tokens, clock.seconds, clock.peak_bytes, clock.busy_seconds, loss)


def _model(workload: Workload, precision: str, device: str):
    if not workload.lora_rank:
        return workload.architecture.model(device)
    import peft

    base = workload.architecture.model(device, "bfloat16" if precision == "bf16" else "float32")
    rank = workload.lora_rank
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(base, lora)


def _mean_loss(model, sequences: list[Sequence]) -> float:
    """Return the loss of a target by the stock forward pass, one sequence at a time."""
    import torch

    total = 0.0
    targets = 0
    for sequence in sequences:
        inputs = {name: torch.tensor([ids], device=model.device) for name, ids in sequence.items()}
        count = sum(label != NO_LABEL for label in sequence["labels"])
        total += model(**inputs).loss.item() * count
        targets += count
    return total / targets


def _pair_loss(model, sequences: list[Sequence]) -> float:
    """Return a reward model's loss, in the same way."""
    import torch

    scores = torch.cat([model(torch.tensor([each["input_ids"]], device=model.device)).logits for each in sequences])
    return -torch.nn.functional.logsigmoid(scores[0::2].float() - scores[1::2].float()).mean().item()
