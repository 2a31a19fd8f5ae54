"""Isolation and the step's loss for a model that the user trains in a loop of their own."""

import copy
import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from padless.attention.autocast import computing_dtype
from padless.attention.hook import ISOLATED
from padless.config import defaults
from padless.errors import UserError, warn
from padless.loading.batch import MicroBatch, collate
from padless.models.devices import DTYPES
from padless.models.encoders import pair_head
from padless.models.layers import first_layers, layer_stack, positions_of
from padless.models.source import rope_barrier
from padless.planning.micro import Layout
from padless.planning.reading import PAIR_LOSS
from padless.probing.probe import Verdict, probe
from padless.tasks.network import Network


class Wrapped(nn.Module):
    """From a micro-batch to its share of the step's loss. `verdict` is what the probe found."""

    def __init__(self, network: Network, layout: Layout, verdict: Verdict) -> None:
        super().__init__()
        self.network, self._rule, self._layout, self.verdict = network, network.rule, layout, verdict

    def forward(self, batch: MicroBatch) -> Tensor:
        model = self.network.model
        _check_fit(self.network, batch)
        dtype = computing_dtype(model.device, model.dtype)
        self.network.precision = next(name for name, known in DTYPES.items() if known == dtype)
        # The chunked head reads the weight alone, so it would pass over an adapter that has been put there since.
        self.network.rule = self._rule if type(model.get_output_embeddings()) is nn.Linear else None
        with torch.autocast(model.device.type, enabled=False):
            parts = [self.network(part.to(model.device)) for part in self._laid_out(batch)]
        shares = [sums[name] / max(1, count) for sums in parts for name, count in batch.counts.items()]
        return torch.stack(shares).sum() * (dist.get_world_size() if dist.is_initialized() else 1)

    def _laid_out(self, batch: MicroBatch) -> list[MicroBatch]:
        """Anew, for a model that must be padded or that keeps long and short pieces apart."""
        barrier = self._layout.barrier or np.inf
        if not self._layout.padded and (batch.lengths.max() <= barrier or batch.lengths.min() > barrier):
            return [batch]
        tokens, sides = batch.tokens(), (batch.lengths > barrier, batch.lengths <= barrier)
        return [collate(tokens[side], batch.counts, self._layout, torch.device("cpu")) for side in sides if side.any()]


def wrap(model: Any, *, z_loss: float = 0.0, require_packed: bool = False) -> Wrapped:
    """Probe a stock model of any task, and return a module from a micro-batch to its share of the step's loss.

    Call `backward` on each share, then step the optimizer. Once `torch.distributed` is set up, a share is multiplied by
    the world size, since data parallelism averages: wrap the result, not the model, in DDP or FSDP. It follows the
    caller's autocast. The model itself still works as before.
    """
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise UserError(
            f"A {type(model).__name__} is no transformers model with a head. Give the one that AutoModelForCausalLM "
            "or AutoModelForMaskedLM loads, and put DDP around the result."
        )
    with first_layers(model):  # A copy, so that neither the model's precision nor its gradients play a part.
        small = copy.deepcopy(model).float().requires_grad_()
    small.zero_grad()
    for module in small.modules():  # One that a library has put in place would still call the original.
        vars(module).pop("forward", None)
    name, layout = type(model).__name__, Layout(defaults.MAX_LENGTH, barrier=rope_barrier(model.config))
    task = "masked" if name.endswith(("ForMaskedLM", "ForPreTraining")) else "causal"
    task = "translation" if model.config.is_encoder_decoder else task
    _choose_by_call(small)
    with torch.enable_grad(), torch.random.fork_rng([]), torch.autocast(small.device.type, enabled=False):
        found = probe(small, name, "fp32", layout, 2**31, task=task, require_packed=require_packed)
    if found.layout.padded:
        warn(f"{name} cannot be packed: {found.verdict.reason}. Each micro-batch is padded instead.")
        model.set_attn_implementation(small.config.get_text_config()._attn_implementation)
    else:
        _choose_by_call(model)
    return Wrapped(type(found.network)(model, found.network.rule, "fp32", z_loss), found.layout, found.verdict)


def _choose_by_call(model: Any) -> None:
    """Isolated attention for a call that brings boundaries, and the model's own for any other.

    Each layer's attention chooses again, since other calls may come before its activations are recomputed.
    """
    if (text := model.config.get_text_config())._attn_implementation != ISOLATED and not text.is_encoder_decoder:
        attentions = [module for module in layer_stack(model).modules() if type(module).__name__.endswith("Attention")]
        for module in (model, model.get_decoder(), *attentions):
            module.register_forward_pre_hook(
                functools.partial(_choose, text, text._attn_implementation), with_kwargs=True
            )


def _choose(config: Any, usual: str, _module: Any, _arguments: Any, keywords: dict[str, Any]) -> None:
    if ("boundaries" in keywords) != (config._attn_implementation == ISOLATED):
        config._attn_implementation = ISOLATED if "boundaries" in keywords else usual


def _check_fit(network: Network, batch: MicroBatch) -> None:
    model, task = (
        network.model,
        "translation" if batch.source else "causal" if batch.token_type_ids is None else "masked",
    )
    if len(batch.target_ids) and task != network.task:
        raise UserError(
            f'The data is for the task {task}, and the model is not. Prepare it with task="{network.task}".'
        )
    if PAIR_LOSS in batch.counts and not pair_head(model):
        raise UserError("The model has no next-sentence head. Load it with AutoModelForPreTraining, or give no pairs.")
    if (positions := positions_of(model)) and batch.max_seqlen > positions:
        raise UserError(
            f"A piece has {batch.max_seqlen} tokens, and the model {positions} positions. Lower max_length."
        )
    rows = model.config.get_text_config().vocab_size
    if batch.input_ids.is_cpu and (largest := int(batch.input_ids.max())) >= rows:
        raise UserError(
            f"The data has the id {largest}, and the model {rows} embeddings. Prepare it with its tokenizer."
        )
