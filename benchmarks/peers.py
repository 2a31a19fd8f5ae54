"""Training by transformers' `Trainer` and by TRL, with padless's optimizer."""

import inspect
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np

from benchmarks.runs import Run
from benchmarks.workloads import NO_LABEL, WEIGHT_DECAY, Sequence, token_count

VARLEN = "varlen"
Batch = list[Sequence]


def flattening(run: Run) -> None:
    steps = run.steps()
    _train(run, _shuffled_batches(run, steps), _flattening_collator(run))


def flattening_by_torchs_products(run: Run) -> None:
    """Do without oneDNN, which a race gives to all where padless takes it."""
    with mock.patch("padless.nn.products._suits", lambda *_: False):
        flattening(run)


def merged(run: Run) -> None:
    """Train on the longest call of each trace alone, with every answer in it as a target."""
    steps = run.steps()
    _train(run, _shuffled_batches(run, [merge_calls(step) for step in steps]), _flattening_collator(run))
    run.clock.tokens = sum(token_count("causal", step) for step in steps[run.workload.timed])


def padding(run: Run) -> None:
    _train(run, _shuffled_batches(run, run.steps()), _padding_collator(run))


def grouped(run: Run) -> None:
    """Sort all timed sequences by length, which pads less than the `Trainer`'s own sampler does."""
    steps = _shuffled_batches(run, run.steps())
    per_step = len(steps[0])
    for part in (slice(run.workload.warm_steps), run.workload.timed):
        sequences = [sequence for step in steps[part] for batch in step for sequence in batch]
        sequences.sort(key=lambda sequence: token_count(run.workload.task, [sequence]))
        batches = _split(sequences, per_step * len(steps[part]))
        np.random.default_rng(0).shuffle(batches)
        steps[part] = _split(batches, len(steps[part]))
    _train(run, steps, _padding_collator(run))


def trl_packing(run: Run) -> None:
    """TRL packs rows itself, so its steps hold as many tokens as padless's, but other sequences."""
    import datasets
    import trl

    datasets.disable_progress_bars()
    workload = run.workload
    arguments = trl.SFTConfig(
        packing=True,
        activation_checkpointing=False,
        max_length=workload.max_length,
        per_device_train_batch_size=run.setting.batch,
        gradient_accumulation_steps=workload.step_tokens // workload.max_length // run.setting.batch,
        **training_arguments(run),
    )
    rows = [{"input_ids": sequence["input_ids"]} for step in run.steps() for sequence in step]
    dataset = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(run.model, arguments, train_dataset=dataset, processing_class=tokenizer_of(run))
    time_training(run, trainer, lambda inputs: inputs["input_ids"].numel())


def merge_calls(sequences: list[Sequence]) -> list[Sequence]:
    """Return the sequences that no other begins with. Each takes over the targets of those that it begins with."""
    longest: list[Sequence] = []
    for sequence in sorted(sequences, key=lambda sequence: sequence["input_ids"]):
        ids = sequence["input_ids"]
        labels = list(sequence["labels"])
        if longest and ids[: len(longest[-1]["input_ids"])] == longest[-1]["input_ids"]:
            for position, label in enumerate(longest.pop()["labels"]):
                if label != NO_LABEL:
                    labels[position] = label
        longest.append({"input_ids": ids, "labels": labels})
    return longest


def packed_attention() -> str:
    """Return the name of the best attention for flattened batches on CUDA."""
    from transformers import utils

    if utils.is_flash_attn_3_available():
        return "flash_attention_3"
    if utils.is_flash_attn_2_available():
        return "flash_attention_2"
    return VARLEN


def _register_varlen() -> None:
    """Let transformers call torch's own FlashAttention kernel, as it calls the flash-attn package's."""
    import torch
    from torch.nn.attention.varlen import varlen_attn
    from transformers import AttentionInterface

    options = {"window_size": (-1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 shares key heads unasked.
        options["enable_gqa"] = True

    def attention(module, query, key, value, attention_mask, *, scaling, cu_seq_lens_q, max_length_q, **_):
        # [1, heads, tokens, head size] to [tokens, heads, head size]
        states = [each[0].transpose(0, 1).to(torch.bfloat16) for each in (query, key, value)]
        boundaries = (cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q)
        return varlen_attn(*states, *boundaries, scale=scaling, **options)[None], None

    AttentionInterface.register(VARLEN, attention)


def _split(items: list, parts: int) -> list[list]:
    """Return so many runs of the items, of near-equal counts."""
    edges = np.linspace(0, len(items), parts + 1).round().astype(int)
    return [items[edges[part] : edges[part + 1]] for part in range(parts)]


def _shuffled_batches(run: Run, steps: list[list[Sequence]]) -> list[list[Batch]]:
    """Return each step's batches. All steps have as many, since the `Trainer` accumulates a fixed number."""
    wanted = round(np.mean([len(step) for step in steps]) / run.setting.batch)
    per_step = max(1, min(wanted, *map(len, steps)))
    random = np.random.default_rng(0)
    return [_split([step[place] for place in random.permutation(len(step))], per_step) for step in steps]


def tokenizer_of(run: Run):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(run.tokenizer_folder)


def _flattening_collator(run: Run) -> Callable:
    from transformers import DataCollatorWithFlattening

    return DataCollatorWithFlattening(return_flash_attn_kwargs=run.setting.attention != "sdpa")


def _padding_collator(run: Run) -> Callable:
    import transformers

    tokenizer = tokenizer_of(run)
    if run.workload.task == "masked":
        return partial(_mask_anew, transformers.DataCollatorForLanguageModeling(tokenizer))
    if run.workload.task == "classification":
        return partial(_pad_labelled, transformers.DataCollatorWithPadding(tokenizer))
    tokenizer.pad_token = tokenizer.pad_token or "<|endoftext|>"
    return transformers.DataCollatorForSeq2Seq(tokenizer)


def _pad_labelled(collator: Callable, batch: Batch):
    return collator([{"input_ids": sequence["input_ids"], "label": sequence["labels"][0]} for sequence in batch])


def _mask_anew(collator: Callable, batch: Batch):
    """Undo padless's masking, so that the peer draws its own as it always does."""
    unmasked = []
    for sequence in batch:
        labels = np.array(sequence["labels"])
        unmasked.append({"input_ids": np.where(labels == NO_LABEL, sequence["input_ids"], labels).tolist()})
    return collator(unmasked)


def training_arguments(run: Run) -> dict:
    from padless.tasks.registry import find_task

    defaults = find_task(run.workload.task).optimizer_defaults
    return {
        "torch_compile": run.setting.compile == "model",
        "output_dir": run.out,
        "use_cpu": run.device == "cpu",
        "bf16": run.setting.precision == "bf16",
        "learning_rate": run.workload.lr,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "adam_beta2": defaults.beta2,
        "weight_decay": WEIGHT_DECAY,
        "num_train_epochs": 1,
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _train(run: Run, steps: list[list[Batch]], collator: Callable) -> None:
    """An item of the data set is a whole batch, so that the steps hold exactly these sequences."""
    import torch
    import transformers

    batches = [batch for step in steps for batch in step]

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(batches)

    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=1,
        gradient_accumulation_steps=len(steps[0]),
        remove_unused_columns=False,
        **training_arguments(run),
    )
    trainer = InOrder(run.model, arguments, lambda items: collator(items[0]), batches)
    counts = iter([token_count(run.workload.task, batch) for batch in batches])
    time_training(run, trainer, lambda inputs: next(counts))


def _compile_layers_and_loss(run: Run) -> None:
    """Compile what padless compiles. Only a causal model's loss is a function that can be replaced."""
    import torch
    from transformers.modeling_layers import GradientCheckpointingLayer

    model = run.model.get_base_model() if run.workload.lora_rank else run.model
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=True)
    if run.workload.task == "causal":
        model.loss_function = torch.compile(model.loss_function, dynamic=True)


def time_training(run: Run, trainer, tokens_in: Callable[[dict], int]) -> None:
    """Train with the setting's attention and compiling, and tell the clock of each batch and step."""
    import transformers

    class Ticking(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            run.clock.train_began()

        def on_step_end(self, *_, **__):
            run.clock.step_ended()

    if run.setting.attention == VARLEN:
        _register_varlen()
    run.model.set_attn_implementation(run.setting.attention)
    if run.setting.compile == "layers":
        _compile_layers_and_loss(run)
    training_step = trainer.training_step

    def counting_step(model, inputs, *others):
        run.clock.count(tokens_in(inputs))
        return training_step(model, inputs, *others)

    trainer.training_step = counting_step
    trainer.add_callback(Ticking)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    run.model.set_attn_implementation("sdpa")
