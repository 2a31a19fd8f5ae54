"""Isolation and the step's loss for a model that the user trains, in a loop of their own or in a `Trainer`."""

import copy
import functools
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from padless.attention.hook import ISOLATED
from padless.config import defaults
from padless.errors import UserError, warn
from padless.loading.batch import MicroBatch, collate
from padless.loading.loader import Loader
from padless.models.devices import DTYPES
from padless.models.layers import first_layers
from padless.models.source import rope_barrier
from padless.planning.micro import Layout
from padless.probing.probe import Verdict, probe
from padless.tasks.causal import CausalNetwork


class Wrapped(nn.Module):
    """From a micro-batch to its share of the step's loss. `verdict` is what the probe found."""

    def __init__(self, network: CausalNetwork, layout: Layout, verdict: Verdict) -> None:
        super().__init__()
        self.network, self._layout, self.verdict = network, layout, verdict

    def forward(self, batch: MicroBatch) -> Tensor:
        model = self.network.model
        if not self._layout.padded:
            model.config.get_text_config()._attn_implementation = ISOLATED
        kind = model.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype
        self.network.precision = next(name for name, known in DTYPES.items() if known == dtype)
        total = torch.stack([self.network(part.to(model.device))["loss"] for part in self._laid_out(batch)]).sum()
        return total * ((dist.get_world_size() if dist.is_initialized() else 1) / batch.counts["loss"])

    def _laid_out(self, batch: MicroBatch) -> list[MicroBatch]:
        """Anew, for a model that must be padded or that keeps long and short pieces apart."""
        barrier = self._layout.barrier or np.inf
        if not self._layout.padded and (batch.lengths.max() <= barrier or batch.lengths.min() > barrier):
            return [batch]
        ids, trained = batch.input_ids.flatten().cpu().numpy(), np.zeros(batch.input_ids.numel(), bool)
        trained[batch.target_places.cpu().numpy() + 1] = True
        sides = [side for side in (batch.lengths > barrier, batch.lengths <= barrier) if side.any()]
        return [
            collate(ids[tokens], trained[tokens], batch.lengths[side], batch.counts, self._layout, torch.device("cpu"))
            for side, tokens in ((side, side.repeat(batch.lengths)) for side in sides)
        ]


def wrap(model: Any, *, z_loss: float = 0.0, require_packed: bool = False) -> Wrapped:
    """Probe a stock causal model, and return a module from a micro-batch to its share of the step's loss.

    Call `backward` on each share, then step the optimizer. Once `torch.distributed` is set up, a share is multiplied by
    the world size, since data parallelism averages: wrap the result, not the model, in DDP or FSDP. It follows the
    caller's autocast. The model itself still works as before.
    """
    if not hasattr(model, "get_output_embeddings"):
        raise UserError(f"A {type(model).__name__} is no transformers model. Wrap the model first, and then in DDP.")
    with first_layers(model):  # A copy, so that neither the model's precision nor its gradients play a part.
        small = copy.deepcopy(model).float().requires_grad_()
    small.zero_grad()
    for module in small.modules():  # One that a library has put in place would still call the original.
        vars(module).pop("forward", None)
    name, layout = type(model).__name__, Layout(defaults.MAX_LENGTH, barrier=rope_barrier(model.config))
    with torch.enable_grad(), torch.random.fork_rng([]):
        found = probe(small, name, "fp32", layout, 2**31, require_packed=require_packed)
    if found.layout.padded:
        warn(f"{name} cannot be packed: {found.verdict.reason}. Each micro-batch is padded instead.")
    network = CausalNetwork(model, found.network.rule, "fp32", z_loss)
    if found.layout.padded:
        model.set_attn_implementation(small.config.get_text_config()._attn_implementation)
    elif (text := model.config.get_text_config())._attn_implementation != ISOLATED:
        for module in (model, model.get_decoder()):  # PEFT calls a model without its hooks.
            module.register_forward_pre_hook(
                functools.partial(_switch_back, text._attn_implementation), with_kwargs=True
            )
    return Wrapped(network, found.layout, found.verdict)


def _switch_back(usual: str, module: Any, _arguments: Any, keywords: dict[str, Any]) -> None:
    """To the model's own attention, in a call that is not ours. Ours stays until then, for recomputed activations."""
    if "boundaries" not in keywords and (text := module.config.get_text_config())._attn_implementation == ISOLATED:
        text._attn_implementation = usual


def attach(trainer: Any, loader: Loader, **options: Any) -> None:
    """Make a `transformers.Trainer`, or one of TRL's, train on the loader's steps. `options` are those of `wrap`.

    Its optimizer, schedule, logging, evaluation and checkpoints stay its own; its data set and batch size are not used.
    """
    if trainer.args.gradient_accumulation_steps != 1 or trainer.args.n_gpu > 1:
        raise UserError(
            "The loader's step_tokens sets the step. Give gradient_accumulation_steps=1, and one GPU a rank."
        )
    if (loader.rank, loader.world_size) != (trainer.args.process_index, trainer.args.world_size):
        raise UserError(f"The loader is for {loader.world_size} ranks, and the trainer has {trainer.args.world_size}.")
    share, stock_forward = wrap(trainer.model, **options), trainer.model.forward

    @functools.wraps(stock_forward)
    def forward(*arguments: Any, micro_batch: MicroBatch | None = None, **keywords: Any) -> Any:
        """The trainer wraps the model itself in DDP, so the share must be computed inside the model's own call."""
        return stock_forward(*arguments, **keywords) if micro_batch is None else share(micro_batch)

    def training_step(model: Any, *_: Any, **__: Any) -> Tensor:
        step, shares = loader.step(trainer.state.global_step), []
        model.train()
        for number, batch in enumerate(step, 1):
            with trainer.accelerator.no_sync(model) if number < len(step) else nullcontext():
                shares.append((loss := model(micro_batch=batch)).detach())
                trainer.accelerator.backward(loss)
        return torch.stack(shares).sum()

    trainer.model.forward, trainer.training_step = forward, training_step
    # It only counts the steps, whose content follows from the trainer's own step number, also after a resume.
    counter = torch.utils.data.DataLoader(range(len(loader)), collate_fn=lambda _: {"step": torch.zeros(1)})  # type: ignore[arg-type, var-annotated]
    trainer.get_train_dataloader = lambda: counter
