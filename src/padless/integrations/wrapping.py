"""Isolation and the step's loss for a model that the user trains in a loop of their own."""

import copy
from contextlib import nullcontext
from dataclasses import replace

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
from padless.models.probing.probe import Probed, ProbeResult, blaming_the_model, probe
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
        packed.precision = next(name for name, candidate in DTYPES.items() if candidate == dtype)
        # The chunked head reads the weight alone, so it would pass over an adapter that has been put there since.
        packed.rule = self._rule if type(model.get_output_embeddings()) is nn.Linear else None
        isolation = self._switch.isolated() if self._switch else nullcontext()
        with isolation, torch.autocast(model.device.type, enabled=False):
            results = [packed(part.to(model.device), self._task.loss) for part in self._laid_out(batch)]
        share = torch.stack([step_share(sums, batch.counts) for sums in results]).sum()
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        return share * world_size

    def _laid_out(self, batch: MicroBatch) -> list[MicroBatch]:
        """Return the batch, collated anew if the model must be padded or keeps long and short sequences apart."""
        layout = self._layout
        barrier = layout.barrier or np.inf
        straddles_barrier = batch.lengths.min() <= barrier < batch.lengths.max()
        if not layout.padded and not straddles_barrier:
            return [batch]
        sequences = batch.to_host_batch()
        starts = batch.cu_seqlens[:-1].long()
        is_real = batch.segment_ids.flatten()[starts].cpu().numpy() >= 0  # The gaps in fixed rows count as sequences.
        if is_real.any():
            sequences = sequences[is_real]
        groups = np.arange(len(sequences.lengths)) if layout.one_by_one else sequences.lengths <= barrier
        return [collate(sequences[groups == group], batch.counts, layout, HOST) for group in np.unique(groups)]


def wrap(
    model: PreTrainedModel, *, z_loss: float = 0.0, require_packed: bool = False, balance: float | None = None
) -> Wrapped:
    """Probe a transformers model of any kind, and return a module from a micro-batch to its share of the step's loss.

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
    kind = kind_of(model)
    probed = _probe_copy(model, kind, require_packed=require_packed, balance=balance)
    attention = attention_implementation(probed.packed.model)
    if probed.layout.padded:
        why = f"{type(model).__name__} cannot be packed: {probed.result.reason}."
        if attention != attention_implementation(model):
            raise UserError(
                f"{why} Padded, it passes the probe only with {attention} attention. "
                f'Load it with attn_implementation="{attention}".'
            )
        warn(f"{why} Each micro-batch is padded instead.")
    task = replace(pretraining_task(kind), z_loss=z_loss)  # type: ignore[call-arg]
    packed = PackedModel(model, kind, probed.packed.rule, balance=probed.packed.balance)
    wrapped = Wrapped(packed, task, probed.layout, probed.result)
    if not probed.layout.padded:  # The other patches act only on calls that bring attention metadata, so they can stay.
        apply_patches(model, [patch for patch in PATCHES if patch is not use_packed_attention])
    if attention == PACKED_ATTENTION:
        wrapped.switch_attention()
    return wrapped


def _probe_copy(model: PreTrainedModel, kind: ModelKind, *, require_packed: bool, balance: float | None) -> Probed:
    """Probe a copy of the first layers, so that the model and the caller's random generators stay as they are."""
    name = type(model).__name__
    layout = BatchLayout(defaults.MAX_LENGTH, barrier=rope_barrier(model.config))
    small = _small_copy(model)
    device = model.device
    forked_rng = torch.random.fork_rng([] if device == HOST else [device], device_type=device.type)
    with forked_rng, torch.enable_grad(), torch.autocast(device.type, enabled=False):
        with blaming_the_model(name):
            try_out(small.eval(), name)
        return probe(small, kind, name, "fp32", layout, 2**31, require_packed=require_packed, balance=balance)


def _small_copy(model: PreTrainedModel) -> PreTrainedModel:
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
    """Refuse a micro-batch that was made for another kind of model, other positions or another vocabulary."""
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
    positions = positions_of(model)
    if positions and batch.max_seqlen > positions:
        raise UserError(
            f"A sequence has {batch.max_seqlen} tokens, and the model {positions} positions. Lower max_length."
        )
    rows = model.config.get_text_config().vocab_size
    if not batch.input_ids.is_cpu:  # Reading an id back would make the host wait for the device.
        return
    largest = int(batch.input_ids.max())
    if largest >= rows:
        raise UserError(
            f"The data has the id {largest}, and the model {rows} embeddings. Prepare it with its tokenizer."
        )
