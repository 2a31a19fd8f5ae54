"""The loader and the wrapped model inside a `transformers.Trainer`."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from padless.api.wrapping import wrap
from padless.errors import UserError
from padless.loading.batch import MicroBatch
from padless.loading.loader import Loader


def attach(trainer: Any, loader: Loader, **options: Any) -> None:
    """Make a `transformers.Trainer`, or one of TRL's, train on the loader's steps. `options` are those of `wrap`.

    Its optimizer, schedule, logging, evaluation and checkpoints stay its own; its data set and batch size are not used.
    """
    _check(trainer, loader)
    share, stock_forward = wrap(model := trainer.model, **options), trainer.model.forward

    @functools.wraps(stock_forward)
    def forward(*arguments: Any, micro_batch: MicroBatch | None = None, **keywords: Any) -> Any:
        """The trainer wraps the model itself in DDP, so the share must be computed inside the model's own call."""
        if micro_batch is None:
            return stock_forward(*arguments, **keywords)
        # The share calls the model again, and the trainer's autocast would never end if it were entered twice.
        outer, model.forward = model.forward, stock_forward
        try:
            return share(micro_batch)
        finally:
            model.forward = outer

    def training_step(wrapped: Any, *_: Any, **__: Any) -> Tensor:
        step, shares = loader.step(trainer.state.global_step), []
        wrapped.train()
        for number, batch in enumerate(step, 1):
            with trainer.accelerator.no_sync(wrapped) if number < len(step) else nullcontext():
                shares.append((loss := wrapped(micro_batch=batch)).detach())
                trainer.accelerator.backward(loss)
        return torch.stack(shares).sum()

    model.forward, trainer.training_step = forward, training_step
    # It only counts the steps, whose content follows from the trainer's own step number, also after a resume.
    numbers: Any = range(len(loader))
    trainer.get_train_dataloader = lambda: DataLoader(numbers, collate_fn=lambda _: {"step": torch.zeros(1)})
    trainer.add_callback(_SameData(loader))


class _SameData(TrainerCallback):  # type: ignore[misc]
    """Keeps the loader's state in the trainer's checkpoints, so that a resume with other data is refused."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def on_train_begin(self, _arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        self._loader.load_state_dict(state.stateful_callbacks.setdefault("padless", self._loader.state_dict()))


def _check(trainer: Any, loader: Loader) -> None:
    given = trainer.args
    if not isinstance(loader, Loader):
        raise UserError(f"A trainer must know its length, which a {type(loader).__name__} does not. Give a Loader.")
    if given.gradient_accumulation_steps != 1 or given.n_gpu > 1:
        raise UserError("The loader sets the step's size. Give gradient_accumulation_steps=1, and one GPU a rank.")
    if given.label_smoothing_factor or trainer.compute_loss_func:
        raise UserError("padless computes the loss. Leave out label_smoothing_factor and compute_loss_func.")
    if (loader.rank, loader.world_size) != (given.process_index, given.world_size):
        raise UserError(f"The loader is for {loader.world_size} ranks, and the trainer has {given.world_size}.")
