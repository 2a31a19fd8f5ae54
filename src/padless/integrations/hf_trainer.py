"""The loader and the wrapped model inside a `transformers.Trainer`."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from padless.batching.micro_batch import MicroBatch
from padless.batching.step import Step
from padless.integrations.hf_trainer_checks import check_loss, check_settings
from padless.integrations.loader import Loader
from padless.integrations.wrapping import Wrapped, wrap
from padless.models.head_hooks import forward_replaced


def attach(trainer: Trainer, loader: Loader, **options: Any) -> None:
    """Make a `transformers.Trainer` or TRL's `SFTTrainer` train on the loader's steps. `options` are those of `wrap`.

    Its optimizer, schedule, logging, evaluation and checkpoints stay its own; its data set and batch size are not used.
    A trainer with another loss, or with a setting that would be bypassed, is refused.
    """
    check_loss(trainer)
    check_settings(trainer, loader)
    # SFTTrainer goes by its own coefficient, whatever the model's config says.
    if hasattr(trainer, "aux_loss_enabled"):
        options.setdefault("balance", trainer.router_aux_loss_coef if trainer.aux_loss_enabled else 0.0)
    steps = _Steps(trainer, loader, wrap(trainer.model, **options))
    trainer.training_step = steps.training_step
    trainer.compute_loss = steps.compute_loss
    trainer.get_train_dataloader = partial(_placeholder_batches, len(loader))
    trainer.add_callback(_Checks(trainer, loader))


def _placeholder_batches(num_steps: int) -> DataLoader[int]:
    """Return batches that only count the steps. Their content follows from the trainer's step, also after a resume."""
    return DataLoader(range(num_steps), collate_fn=lambda _: {"step": torch.zeros(1)})  # type: ignore[arg-type]


class _Steps:
    """Runs the trainer's own `training_step` once for each micro-batch of the loader's step."""

    def __init__(self, trainer: Trainer, loader: Loader, wrapped: Wrapped) -> None:
        self._trainer = trainer
        self._loader = loader
        self._wrapped = wrapped
        self._model = trainer.model
        self._hf_forward = trainer.model.forward
        self._hf_training_step = trainer.training_step
        self._hf_compute_loss = trainer.compute_loss
        self._log = _SftLog(trainer, wrapped) if hasattr(trainer, "_total_train_tokens") else None

    def training_step(self, model: nn.Module, inputs: dict[str, object], *_args: object, **_kwargs: object) -> Tensor:
        step = self._loader.step(self._trainer.state.global_step)
        shares = []
        for number, batch in enumerate(step, 1):
            is_last = number == len(step)
            gradient_sync = nullcontext() if is_last else self._trainer.accelerator.no_sync(model)
            with gradient_sync:
                shares.append(self._hf_training_step(model, {"micro_batch": batch}))
        if self._log:
            self._log.end_step(step)
        # The trainer goes on to count tokens and FLOPs from `inputs`, and sums them over the ranks.
        rank_tokens = len(range(self._loader.rank, step.tokens, self._loader.world_size))
        inputs["input_ids"] = inputs["attention_mask"] = torch.ones(rank_tokens, dtype=torch.bool)
        return torch.stack(shares).sum()

    def compute_loss(self, model: nn.Module, inputs: dict[str, object], *args: object, **kwargs: object) -> object:
        if "micro_batch" not in inputs:  # Evaluation.
            return self._hf_compute_loss(model, inputs, *args, **kwargs)
        # The trainer has put DDP around the model itself, so the share is computed inside the model's own call.
        self._hf_forward = self._model.forward
        with forward_replaced(self._model, self._forward), self._trainer.accelerator.autocast():
            return model(**inputs)

    def _forward(self, micro_batch: MicroBatch) -> Tensor:
        with forward_replaced(self._model, self._hf_forward):
            return self._wrapped(micro_batch)


class _SftLog:
    """Keeps up what `SFTTrainer` logs beside its loss, over the targets of each whole step."""

    def __init__(self, trainer: Trainer, wrapped: Wrapped) -> None:
        self._trainer = trainer
        self._sums: dict[str, Tensor] = {}
        wrapped.packed.observer = self._add_logits
        wrapped.register_forward_hook(self._add_balance_loss)

    def end_step(self, step: Step) -> None:
        trainer = self._trainer
        names = ["entropy", "mean_token_accuracy"]
        if trainer.aux_loss_enabled:
            names.append("aux_loss")
        zero = torch.zeros((), device=trainer.args.device)
        totals = trainer.accelerator.reduce(torch.stack([self._sums.pop(name, zero) for name in names]), "sum")
        for name, total in zip(names, totals.tolist(), strict=True):
            trainer._metrics["train"][name].append(total / max(1, step.targets))
        trainer._total_train_tokens += step.tokens
        trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]

    def _add_logits(self, logits: Tensor, targets: Tensor) -> None:
        probabilities = logits.softmax(1, dtype=torch.float32)
        self._add("entropy", torch.special.entr(probabilities, out=probabilities).sum())
        self._add("mean_token_accuracy", (logits.argmax(1) == targets).sum(dtype=torch.float32))

    def _add_balance_loss(self, wrapped: Wrapped, _args: object, _share: Tensor) -> None:
        if wrapped.balance_loss is not None:
            self._add("aux_loss", wrapped.balance_loss)

    def _add(self, name: str, value: Tensor) -> None:
        self._sums[name] = self._sums.get(name, 0) + value


class _Checks(TrainerCallback):  # type: ignore[misc]
    """Refuses settings that were changed after `attach`, and a resume with other data than the checkpoint's."""

    def __init__(self, trainer: Trainer, loader: Loader) -> None:
        self._trainer = trainer
        self._loader = loader

    def on_train_begin(
        self, _training_args: TrainingArguments, state: TrainerState, *_args: object, **_kwargs: object
    ) -> None:
        check_settings(self._trainer, self._loader)
        saved_state = state.stateful_callbacks.setdefault("padless", self._loader.state_dict())
        self._loader.load_state_dict(saved_state)
