"""Isolation and the step's loss for a model that the user trains in a loop of their own."""

import copy
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.batching.assignment import BatchLayout
from padless.batching.micro_batch import MicroBatch, collate
from padless.config import defaults
from padless.errors import UserError, warn
from padless.integrations.attention_switch import AttentionSwitch
from padless.models.devices import DTYPES, HOST
from padless.models.encoders import pair_head
from padless.models.layers import first_layers, layer_stack, positions_of
from padless.models.packed import PackedModel
from padless.models.probing.probe import ProbeResult, blaming_the_model, probe
from padless.models.source import rope_barrier
from padless.models.trial import try_out
from padless.nn.autocast import computing_dtype
from padless.planning.host_batch import PAIR_LOSS


class Wrapped(nn.Module):
    """From a micro-batch to its share of the step's loss. `verdict` is what the probe found."""

    def __init__(self, network: PackedModel, layout: BatchLayout, verdict: ProbeResult) -> None:
        super().__init__()
        self.network, self._rule, self._layout, self.verdict = network, network.rule, layout, verdict
        self._switch = None
        if network.attention and not layout.padded:
            self._switch = AttentionSwitch.of(network.model, layer_stack(network.model))

    def forward(self, batch: MicroBatch) -> Tensor:
        model = self.network.model
        _check_fit(self.network, batch)
        dtype = computing_dtype(model.device, model.dtype)
        self.network.precision = next(name for name, known in DTYPES.items() if known == dtype)
        # The chunked head reads the weight alone, so it would pass over an adapter that has been put there since.
        self.network.rule = self._rule if type(model.get_output_embeddings()) is nn.Linear else None
        isolation = self._switch.isolated() if self._switch else nullcontext()
        with isolation, torch.autocast(model.device.type, enabled=False):
            parts = [self.network(part.to(model.device)) for part in self._laid_out(batch)]
        shares = [sums[name] / max(1, count) for sums in parts for name, count in batch.counts.items()]
        return torch.stack(shares).sum() * (dist.get_world_size() if dist.is_initialized() else 1)

    def _laid_out(self, batch: MicroBatch) -> list[MicroBatch]:
        """Anew, for a model that must be padded or that keeps long and short sequences apart."""
        barrier = self._layout.barrier or np.inf
        if not self._layout.padded and (batch.lengths.max() <= barrier or batch.lengths.min() > barrier):
            return [batch]
        tokens = batch.tokens()
        is_real = batch.segment_ids.flatten()[batch.cu_seqlens[:-1].long()].cpu().numpy() >= 0
        if is_real.any():  # The gaps in fixed rows count as sequences.
            tokens = tokens[is_real]
        groups = np.arange(len(tokens.lengths)) if self._layout.one_by_one else tokens.lengths <= barrier
        return [collate(tokens[groups == group], batch.counts, self._layout, HOST) for group in np.unique(groups)]


def wrap(model: Any, *, z_loss: float = 0.0, require_packed: bool = False, balance: float | None = None) -> Wrapped:
    """Probe a stock model of any task, and return a module from a micro-batch to its share of the step's loss.

    Call `backward` on each share, then step the optimizer. Once `torch.distributed` is set up, a share is multiplied by
    the world size, since data parallelism averages: wrap the result, not the model, in DDP or FSDP. It follows the
    caller's autocast. The model itself still works as before. `balance` is the coefficient of a mixture of experts'
    balance loss, in place of the config's.
    """
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise UserError(
            f"A {type(model).__name__} is no transformers model with a head. Give the one that AutoModelForCausalLM "
            "or AutoModelForMaskedLM loads, and put DDP around the result."
        )
    name, layout = type(model).__name__, BatchLayout(defaults.MAX_LENGTH, barrier=rope_barrier(model.config))
    task = "masked" if name.endswith(("ForMaskedLM", "ForPreTraining")) else "causal"
    task = "translation" if model.config.is_encoder_decoder else task
    small, device = _small_copy(model), model.device
    keeping_seeds = torch.random.fork_rng([] if device == HOST else [device], device_type=device.type)
    with keeping_seeds, torch.enable_grad(), torch.autocast(device.type, enabled=False):
        with blaming_the_model(name):
            try_out(small.eval(), name)
        found = probe(small, name, "fp32", layout, 2**31, task=task, require_packed=require_packed, balance=balance)
    if found.layout.padded:
        needed = small.config.get_text_config()._attn_implementation
        if needed != model.config.get_text_config()._attn_implementation:
            raise UserError(
                f"{name} cannot be packed: {found.verdict.reason}. Padded, it passes the probe only with {needed} "
                f'attention. Load it with attn_implementation="{needed}".'
            )
        warn(f"{name} cannot be packed: {found.verdict.reason}. Each micro-batch is padded instead.")
    network = type(found.network)(model, found.network.rule, "fp32", z_loss)
    network.balance = found.network.balance
    return Wrapped(network, found.layout, found.verdict)


def _small_copy(model: Any) -> Any:
    """Return the first layers in fp32, so that neither the model's precision nor its gradients play a part."""
    with first_layers(model):
        small = copy.deepcopy(model).float().requires_grad_()
    small.zero_grad()
    for module in small.modules():
        if isinstance(module, PreTrainedModel) and getattr(module, "use_kernels", False):
            module.use_kernels = False  # Else `eval()` would fetch other kernels from the Hub than those that train.
    for module in small.modules():  # One that a library has put in place would still call the original.
        vars(module).pop("forward", None)
    return small


def _check_fit(network: PackedModel, batch: MicroBatch) -> None:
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
            f"A sequence has {batch.max_seqlen} tokens, and the model {positions} positions. Lower max_length."
        )
    rows = model.config.get_text_config().vocab_size
    if batch.input_ids.is_cpu and (largest := int(batch.input_ids.max())) >= rows:
        raise UserError(
            f"The data has the id {largest}, and the model {rows} embeddings. Prepare it with its tokenizer."
        )
