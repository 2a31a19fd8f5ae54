"""One training run by one contender. Each is called in a process of its own, and imports torch only there."""

import json
import resource
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.workloads import LR, Workload, tokens_of
from padless.cli.tuning import tune_process


@dataclass(frozen=True)
class Setting:
    trainer: str  # padless, flattening, padding, grouped (padding, by length) or trl.
    precision: str = "fp32"
    batch: int | None = None  # Examples in a forward pass, on average; for TRL, rows. None is the whole step.
    compile: str | None = None  # "layers", as padless compiles, or for a peer "model": Trainer's own torch_compile.
    options: dict = field(default_factory=dict)

    def __str__(self) -> str:
        batch = "" if self.trainer == "padless" else f"batch {self.batch or 'a whole step'}"
        options = (f"{key}={value}" for key, value in self.options.items())
        compiled = self.compile and f"compiled {self.compile}"
        return ", ".join(filter(None, (self.precision, batch, compiled, *options)))


class Clock:
    """Counts the tokens and seconds of the steps after the warm ones."""

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload, self.device, self.steps, self.tokens = workload, device, 0, 0

    def step_ended(self) -> None:
        import torch

        self.steps += 1
        if self.device == "cuda" and self.steps in (self.workload.warm_steps, self.workload.steps):
            torch.cuda.synchronize()
            if self.steps == self.workload.warm_steps:
                torch.cuda.reset_peak_memory_stats()
        if self.steps == self.workload.warm_steps:
            self.started, self.tokens = time.perf_counter(), 0
        if self.steps <= self.workload.steps:
            self.ended, self.timed_tokens = time.perf_counter(), self.tokens


def run(workload: Workload, setting: Setting, folder: Path, device: str) -> dict:
    """Every contender gets the settings of the process and of torch that the `padless` command makes for itself."""
    tune_process(device)
    import torch

    from padless.models.devices import borrowed

    examples, clock = json.loads((folder / "examples.json").read_text()), Clock(workload, device)
    with tempfile.TemporaryDirectory() as out, borrowed(torch.device(device)):
        train = _padless if setting.trainer == "padless" else _peer
        train(workload, setting, folder, examples["steps"], clock, out)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else peak
        model = _auto_class(workload).from_pretrained(f"{out}/model", use_kernels=False).to(device).eval()
    loss = targets = 0
    with torch.no_grad():
        for example in examples["held_out"]:
            ids, labels = (torch.tensor([example[key]], device=device) for key in ("input_ids", "labels"))
            count = int((labels != -100).sum())
            loss, targets = loss + model(input_ids=ids, labels=labels).loss.item() * count, targets + count
    # Activations are the peak less fp32 weights and, of those that are trained, gradients and two moments.
    return {
        "speed": clock.timed_tokens / (clock.ended - clock.started),
        "memory": peak,
        "activations": peak - (4 if workload.lora_rank else 16) * model.num_parameters(),
        "loss": loss / targets,
    }


def _auto_class(workload):
    import transformers

    others = {"masked": transformers.AutoModelForMaskedLM, "translation": transformers.AutoModelForSeq2SeqLM}
    return others.get(workload.task, transformers.AutoModelForCausalLM)


def _padless(workload, setting, folder, steps, clock, out):
    import padless

    class Ticking(padless.Callback):
        def on_train_begin(self, trainer):
            run = trainer.run
            assert run.config.machine.compile == bool(setting.compile), run.model.probe

        def on_step_end(self, trainer, metrics):
            clock.tokens += metrics["tokens"]
            clock.step_ended()

    padless.Trainer(
        folder / "model",
        folder / "store",
        task=workload.task,
        callbacks=[Ticking()],
        out=out,
        lora_rank=workload.lora_rank,
        max_length=workload.max_length,
        step_tokens=workload.step_tokens,
        epochs=1,
        lr=LR,
        schedule="constant",
        warmup_steps=0,
        keep_last=0,
        device=clock.device,
        precision=setting.precision,
        compile=bool(setting.compile),
        **setting.options,
    ).fit()


def _peer(workload, setting, folder, steps, clock, out):
    import transformers

    from padless.models.layers import compile_layers

    class Ticking(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.step_ended()

    options = dict(setting.options)
    attention = options.pop("attention", "sdpa")
    is_frozen_in_bf16 = workload.lora_rank and setting.precision == "bf16"  # As padless keeps its base.
    model = _auto_class(workload).from_pretrained(
        folder / "model",
        attn_implementation=attention,
        dtype="bfloat16" if is_frozen_in_bf16 else "float32",
        use_kernels=False,  # Nothing is downloaded, so neither side has kernels from the Hub.
    )
    if rank := workload.lora_rank:
        import peft

        lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    if setting.compile == "layers":
        compile_layers(model)
    options |= {
        "torch_compile": setting.compile == "model",
        "output_dir": out,
        "use_cpu": clock.device == "cpu",
        "bf16": setting.precision == "bf16",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "adam_beta2": 0.95 if workload.task == "causal" else 0.98,
        "weight_decay": 0.01,
        "num_train_epochs": 1,
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = (_trl if setting.trainer == "trl" else _trainer)(workload, setting, folder, steps, model, options)
    forward_and_backward = trainer.training_step

    def counting(model, inputs, *others):
        mask = inputs.get("attention_mask")
        clock.tokens = clock.tokens + (inputs["input_ids"].numel() if mask is None else mask.sum())
        if workload.task == "translation":
            clock.tokens = clock.tokens + (inputs["labels"] >= 0).sum()
        return forward_and_backward(model, inputs, *others)

    trainer.training_step = counting
    trainer.add_callback(Ticking)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    clock.timed_tokens = int(clock.timed_tokens)
    (model.merge_and_unload() if workload.lora_rank else model).save_pretrained(f"{out}/model")


def _trainer(workload, setting, folder, steps, model, options):
    """An item of the data set is a whole forward pass, so that the steps hold exactly the examples of padless's."""
    import numpy as np
    import torch
    import transformers

    passes = round(sum(map(len, steps)) / len(steps) / setting.batch) if setting.batch else 1
    passes = max(1, min(passes, *map(len, steps)))
    items = []
    for number, step in enumerate(steps):
        order = np.random.default_rng(number).permutation(len(step))
        items += [[step[place] for place in part] for part in np.array_split(order, passes)]
    if setting.trainer == "grouped":  # All timed examples sorted, which pads less than the Trainer's own sampler.
        warm = workload.warm_steps * passes
        timed = sorted((example for item in items[warm:] for example in item), key=partial(tokens_of, workload))
        parts = np.array_split(np.arange(len(timed)), len(items) - warm)
        items[warm:] = [[timed[place] for place in parts[n]] for n in np.random.default_rng(0).permutation(len(parts))]
    if workload.task == "masked":  # The peer draws its own masks.
        items = [[{"input_ids": _unmasked(**example)} for example in item] for item in items]
        collator = transformers.DataCollatorForLanguageModeling(
            transformers.AutoTokenizer.from_pretrained(folder / "model")
        )
    elif setting.trainer == "flattening":
        collator = transformers.DataCollatorWithFlattening()
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
        tokenizer.pad_token = tokenizer.pad_token or "<|endoftext|>"
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(items)

    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=1, gradient_accumulation_steps=passes, remove_unused_columns=False, **options
    )
    return InOrder(model, arguments, lambda batch: collator(batch[0]), items)


def _unmasked(input_ids, labels):
    return [shown if label == -100 else label for shown, label in zip(input_ids, labels, strict=True)]


def _trl(workload, setting, folder, steps, model, options):
    """It packs rows itself, so its steps hold as many tokens as ours but other examples."""
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    arguments = trl.SFTConfig(
        packing=True,
        activation_checkpointing=False,
        max_length=workload.max_length,
        per_device_train_batch_size=setting.batch,
        gradient_accumulation_steps=workload.step_tokens // workload.max_length // setting.batch,
        **options,
    )
    examples = datasets.Dataset.from_list([{"input_ids": example["input_ids"]} for step in steps for example in step])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    return trl.SFTTrainer(model, arguments, train_dataset=examples, processing_class=tokenizer)


def matrix_rate(precision: str, device: str, is_tiny: bool) -> float:
    """FLOP/s of `torch.mm` on large squares, sustained for some seconds as training is."""
    import torch

    size, duration = (8192, 1) if device == "cuda" else (2048, 5)
    if is_tiny:
        size, duration = 64, 0.01
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    left, right = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(2))
    product = left @ right
    product[0, 0].item()
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < duration:
        for _ in range(4):
            torch.mm(left, right, out=product)
        product[0, 0].item()
        count += 4
    return 2 * size**3 * count / seconds
