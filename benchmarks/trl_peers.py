"""Preference tuning, reward models and distillation by TRL, on padless's own ids and steps.

Each step's examples are sorted by length before they are cut into batches, which pads least.
"""

import copy
from collections.abc import Callable

from benchmarks import peers
from benchmarks.runs import Run
from benchmarks.workloads import NO_LABEL, Sequence


def dpo(run: Run, *, precompute: bool) -> None:
    import trl

    class Trainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

        def _precompute_ref_logps(self, *arguments):
            with run.clock.adding():
                return super()._precompute_ref_logps(*arguments)

    def row(chosen: Sequence, rejected: Sequence) -> dict:
        prompt_ids, chosen_ids = _prompt_and_answer(chosen)
        rejected_ids = _prompt_and_answer(rejected)[1]
        return {"prompt_ids": prompt_ids, "chosen_ids": chosen_ids, "rejected_ids": rejected_ids}

    arguments = trl.DPOConfig(precompute_ref_log_probs=precompute, max_length=None, **_arguments(run))
    reference = None if precompute else copy.deepcopy(run.model)
    dataset = _dataset(run, row, 2)
    _time(run, Trainer(run.model, reference, arguments, train_dataset=dataset, processing_class=_tokenizer(run)))


def reward(run: Run) -> None:
    import trl

    def row(chosen: Sequence, rejected: Sequence) -> dict:
        return {"chosen_ids": chosen["input_ids"], "rejected_ids": rejected["input_ids"]}

    arguments = trl.RewardConfig(max_length=None, **_arguments(run))
    dataset = _dataset(run, row, 2)
    _time(run, trl.RewardTrainer(run.model, arguments, train_dataset=dataset, processing_class=_tokenizer(run)))


def gkd(run: Run) -> None:
    """With `lmbda=0` it samples nothing, and with `beta=0` its divergence is the forward KL."""
    from transformers import DataCollatorForSeq2Seq
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    tokenizer = _tokenizer(run)
    arguments = GKDConfig(lmbda=0.0, beta=0.0, temperature=1.0, **_arguments(run))
    collator = DataCollatorForSeq2Seq(tokenizer)
    dataset = _dataset(run, dict)
    _time(run, GKDTrainer(run.model, _teacher(run), arguments, collator, dataset, processing_class=tokenizer))


def chunked_distillation(run: Run) -> None:
    """`DistillationTrainer` always samples. Here it is handed the data's answers instead, for its chunked loss."""
    import torch
    import transformers
    import trl
    from trl.trainer.utils import pad

    class Trainer(trl.DistillationTrainer):
        get_train_dataloader = transformers.Trainer.get_train_dataloader
        _get_train_sampler = transformers.Trainer._get_train_sampler
        _prepare_inputs = transformers.Trainer._prepare_inputs

    def collate(rows: list[dict]) -> dict:
        batch = {"num_items_in_batch": torch.tensor(float(step_targets[rows[0]["step"]]))}
        prompts, answers = zip(*map(_prompt_and_answer, rows), strict=True)
        for name, part, side in (("prompt", prompts, "left"), ("completion", answers, "right")):
            tensors = [torch.tensor(ids) for ids in part]
            batch[f"{name}_ids"] = pad(tensors, padding_side=side)
            batch[f"{name}_mask"] = pad([torch.ones_like(ids) for ids in tensors], padding_side=side)
        return batch

    step_targets = [sum(len(_prompt_and_answer(each)[1]) for each in step) for step in run.steps()]
    dataset = _dataset(run, dict)
    dataset = dataset.add_column("step", [number // run.workload.step_examples for number in range(len(dataset))])
    arguments = trl.DistillationConfig(beta=0.0, **_arguments(run))
    trainer = Trainer(run.model, _teacher(run), arguments, dataset, processing_class=_tokenizer(run))
    trainer.data_collator = collate
    _time(run, trainer)


def _prompt_and_answer(sequence: Sequence) -> tuple[list[int], list[int]]:
    """Anything after the last target, such as a template's closing newline, is left out."""
    targets = [place for place, label in enumerate(sequence["labels"]) if label != NO_LABEL]
    return sequence["input_ids"][: targets[0]], sequence["input_ids"][targets[0] : targets[-1] + 1]


def _dataset(run: Run, row: Callable[..., dict], sequences_a_row: int = 1):
    import datasets

    datasets.disable_progress_bars()
    rows = []
    for step in run.steps():
        examples = [step[first : first + sequences_a_row] for first in range(0, len(step), sequences_a_row)]
        examples.sort(key=lambda example: max(len(sequence["input_ids"]) for sequence in example))
        rows += [row(*example) for example in examples]
    return datasets.Dataset.from_list(rows)


def _arguments(run: Run) -> dict:
    batch = min(run.setting.batch, run.workload.step_examples)
    return peers.training_arguments(run) | {
        "activation_checkpointing": False,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": run.workload.step_examples // batch,
        "train_sampling_strategy": "sequential",
    }


def _tokenizer(run: Run):
    tokenizer = peers.tokenizer_of(run)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _teacher(run: Run):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(run.teacher_folder, dtype="float32")


def _time(run: Run, trainer) -> None:
    peers.time_training(run, trainer, lambda inputs: 0)
    timed = run.steps()[run.workload.timed]
    run.clock.tokens = sum(len(sequence["input_ids"]) for step in timed for sequence in step)
    run.clock.computed_tokens = run.clock.tokens
