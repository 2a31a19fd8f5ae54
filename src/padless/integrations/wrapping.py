"""Isolation and the step's loss for a model that the user trains in a loop of their own."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.batching.micro_batch import MicroBatch
from padless.config import defaults
from padless.errors import UserError, warn
from padless.integrations.attention_switch import AttentionSwitch
from padless.models.devices import DTYPES, HOST
from padless.models.kinds import DECODER, ENCODER, ENCODER_DECODER, ModelKind, kind_of
from padless.models.layers import attention_implementation, first_layers, layer_stack, positions_of
from padless.models.packed import PackedModel, step_share
from padless.models.patches import PATCHES, apply_patches
from padless.models.patches.attention_hook import use_packed_attention
from padless.models.probing.probe import ProbeResult, blaming_the_model, probe
from padless.models.source import rope_barrier
from padless.models.trial import try_out
from padless.nn.attention.hook import PACKED_ATTENTION
from padless.nn.autocast import computing_dtype
from padless.tasks.registry import pretraining_task
from padless.tasks.task import Task


class Wrapped(nn.Module):
    """From a micro-batch to its share of the step's loss. `verdict` is what the probe found."""

    def __init__(self, packed: PackedModel, task: Task, layout: BatchLayout, verdict: ProbeResult) -> None:
        super().__init__()
        self.packed = packed
        self.verdict = verdict
        self._task = task
        self._rule = packed.rule
        self._layout = layout
        self._switch: AttentionSwitch | None = None

    def switch_attention(self) -> None:
        """Use packed attention for the length of each call, and leave the model's own in place between calls."""
        self._switch = AttentionSwitch.of(self.packed.model, layer_stack(self.packed.model))

    def forward(self, batch: MicroBatch) -> Tensor:
        packed = self.packed
        model = packed.model
        _check_fit(packed, batch)
        dtype = computing_dtype(model.device, model.dtype)
        packed.precision = next(name for name, known in DTYPES.items() if known == dtype)
        # The chunked head reads the weight alone, so it would pass over an adapter that has been put there since.
        packed.rule = self._rule if type(model.get_output_embeddings()) is nn.Linear else None
        isolation = self._switch.isolated() if self._switch else nullcontext()
        with isolation, torch.autocast(model.device.type, enabled=False):
            results = [packed(part.to(model.device), self._task.loss) for part in self._laid_out(batch)]
        share = torch.stack([step_share(sums, batch.counts) for sums in results]).sum()
        return share * (dist.get_world_size() if dist.is_initialized() else 1)

    def _laid_out(self, batch: MicroBatch) -> list[MicroBatch]:
        """Anew, for a model that must be padded or that keeps long and short sequences apart."""
        barrier = self._layout.barrier or np.inf
        if not self._layout.padded and (batch.lengths.max() <= barrier or batch.lengths.min() > barrier):
            return [batch]
        tokens = batch.to_host_batch()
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
    kind = kind_of(model)
    small, device = _small_copy(model), model.device
    keeping_seeds = torch.random.fork_rng([] if device == HOST else [device], device_type=device.type)
    with keeping_seeds, torch.enable_grad(), torch.autocast(device.type, enabled=False):
        with blaming_the_model(name):
            try_out(small.eval(), name)
        found = probe(small, kind, name, "fp32", layout, 2**31, require_packed=require_packed, balance=balance)
    if found.layout.padded:
        needed = small.config.get_text_config()._attn_implementation
        if needed != model.config.get_text_config()._attn_implementation:
            raise UserError(
                f"{name} cannot be packed: {found.result.reason}. Padded, it passes the probe only with {needed} "
                f'attention. Load it with attn_implementation="{needed}".'
            )
        warn(f"{name} cannot be packed: {found.result.reason}. Each micro-batch is padded instead.")
    task = replace(pretraining_task(kind), z_loss=z_loss)  # type: ignore[call-arg]
    packed = PackedModel(model, kind, found.packed.rule, balance=found.packed.balance)
    wrapped = Wrapped(packed, task, found.layout, found.result)
    if not found.layout.padded:  # The other patches act only on calls that bring attention metadata, so they can stay.
        apply_patches(model, [patch for patch in PATCHES if patch is not use_packed_attention])
    if attention_implementation(small) == PACKED_ATTENTION:
        wrapped.switch_attention()
    return wrapped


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


def _check_fit(packed: PackedModel, batch: MicroBatch) -> None:
    model = packed.model
    if batch.source:
        needed: ModelKind = ENCODER_DECODER
    else:
        needed = DECODER if batch.token_type_ids is None else ENCODER
    if len(batch.targets) and needed is not packed.kind:
        raise UserError(
            f"The data is for the task {pretraining_task(needed).name}, and the model is not. "
            f'Prepare it with task="{pretraining_task(packed.kind).name}".'
        )
    if (positions := positions_of(model)) and batch.max_seqlen > positions:
        raise UserError(
            f"A sequence has {batch.max_seqlen} tokens, and the model {positions} positions. Lower max_length."
        )
    rows = model.config.get_text_config().vocab_size
    if batch.input_ids.is_cpu and (largest := int(batch.input_ids.max())) >= rows:
        raise UserError(
            f"The data has the id {largest}, and the model {rows} embeddings. Prepare it with its tokenizer."
        )
