"""Isolation and the step's loss for a model that the user trains in a loop of their own."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.batching.micro_batch import MicroBatch, SharedPrefixes
from padless.batching.sharing import Sharing
from padless.config import defaults
from padless.data.store.index import Integers
from padless.errors import UserError, warn
from padless.integrations.attention_switch import AttentionSwitch
from padless.models.balance import BALANCE_LOSS, EXPERT_LOAD
from padless.models.devices import DTYPES, HOST
from padless.models.kinds import DECODER, ENCODER, ENCODER_DECODER, ModelKind, kind_of
from padless.models.layers import attention_implementation, first_layers, layer_stack, positions_of
from padless.models.packed import LossFunction, PackedModel, Sums, step_share
from padless.models.patches import Patch, apply_patches
from padless.models.patches.attention_hook import use_packed_attention
from padless.models.probing.probe import Probed, ProbeResult, blaming_the_model, probe
from padless.models.source import rope_barrier
from padless.models.trial import try_out
from padless.nn.attention.hook import PACKED_ATTENTION
from padless.nn.autocast import computing_dtype
from padless.nn.head import LogitRule
from padless.planning.host_batch import HostBatch
from padless.tasks.registry import pretraining_task


@dataclass(frozen=True)
class Findings:
    """What the probe found on a copy of a model."""

    result: ProbeResult
    layout: BatchLayout
    rule: LogitRule | None
    balance: float
    has_packed_attention: bool
    patches: tuple[Patch, ...]


class Wrapped(nn.Module):
    """From a micro-batch to its share of the step's loss. `verdict` is what the probe found."""

    def __init__(self, model: PreTrainedModel, findings: Findings, z_loss: float = 0.0) -> None:
        super().__init__()
        kind = kind_of(model)
        self.packed = PackedModel(model, kind, findings.rule, balance=findings.balance)
        self.verdict = findings.result
        self.layout = findings.layout
        self.balance_loss: Tensor | None = None  # Of the last micro-batch, times its targets.
        self._task = replace(pretraining_task(kind), z_loss=z_loss)  # type: ignore[call-arg]
        self._rule = self.packed.rule
        self._has_told_of_sharing = False
        # These patches act only on calls that bring attention metadata, so they can stay.
        apply_patches(model, [patch for patch in findings.patches if patch is not use_packed_attention])
        # Packed attention is used for the length of each call. Between calls the model has its own.
        self._switch = AttentionSwitch.of(model, layer_stack(model)) if findings.has_packed_attention else None

    def forward(self, batch: MicroBatch) -> Tensor:
        _check_fit(self.packed, batch)
        results = [self.run(part, self._task.loss) for part in self._laid_out(batch)]
        if EXPERT_LOAD in results[0]:  # The rest of the step is out of sight, so the micro-batch balances by itself.
            load = torch.stack([sums[EXPERT_LOAD] for sums in results]).sum(0)
            results = [self.packed.with_balance_loss(sums, load, batch.own_count) for sums in results]
            self.balance_loss = torch.stack([sums[BALANCE_LOSS].detach() for sums in results]).sum()
        share = torch.stack([step_share(sums, batch.counts) for sums in results]).sum()
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        return share * world_size

    def run(self, batch: MicroBatch, loss_function: LossFunction) -> Sums:
        """Return the function's sums on a micro-batch in the model's layout, under the caller's autocast."""
        packed = self.packed
        model = packed.model
        dtype = computing_dtype(model.device, model.dtype)
        packed.precision = next(name for name, candidate in DTYPES.items() if candidate == dtype)
        # The chunked head reads the weight alone, so it would pass over an adapter that has been put there since.
        packed.rule = self._rule if type(model.get_output_embeddings()) is nn.Linear else None
        isolation = self._switch.isolated() if self._switch else nullcontext()
        with isolation, torch.autocast(model.device.type, enabled=False):
            return packed(batch.to(model.device), loss_function)

    def apart(self, lengths: Integers) -> list[Integers]:
        """Return the numbers of the sequences that may run together, for each pass that they need."""
        groups = np.arange(len(lengths)) if self.layout.one_by_one else lengths <= (self.layout.barrier or np.inf)
        return [np.flatnonzero(groups == group) for group in np.unique(groups)]

    def _laid_out(self, batch: MicroBatch) -> list[MicroBatch]:
        """Return the batch, collated anew if the model must be padded, keeps some sequences apart, or cannot share."""
        layout = self.layout
        if batch.closes:
            return [batch]
        if batch.shared:
            if self._can_share(batch.shared):
                return [batch]
        elif not layout.padded and len(self.apart(batch.lengths)) == 1:
            return [batch]
        if batch.opens:  # Its branches will not read it, but other ranks may wait for its passes.
            return [replace(collate(HostBatch.filler(), batch.counts, layout, HOST), opens=batch.opens)]
        sequences = batch.to_host_batch()
        if not batch.shared:  # The gaps in fixed rows count as sequences.
            is_real = batch.segment_ids.flatten()[batch.cu_seqlens[:-1].long()].cpu().numpy() >= 0
            sequences = sequences[is_real] if is_real.any() else sequences
        return [collate(sequences[numbers], batch.counts, layout, HOST) for numbers in self.apart(sequences.lengths)]

    def _can_share(self, shared: SharedPrefixes) -> bool:
        if self.layout.sharing:
            longest = max(shared.tree.trunk_tokens, shared.sequences.lengths.max())
            return bool(longest <= (self.layout.barrier or np.inf))
        if not self._has_told_of_sharing:
            self._has_told_of_sharing = True
            warn(
                f"{why_unshared(self.packed.model, self.verdict)} Each micro-batch's sequences are computed whole "
                "instead, which takes more memory than micro_tokens says. Leave out share_prefixes."
            )
        return False


def why_unshared(model: PreTrainedModel, result: ProbeResult) -> str:
    return f"{type(model).__name__} cannot share prefixes: {result.sharing_failure or 'it is padded'}."


def wrap(
    model: PreTrainedModel, *, z_loss: float = 0.0, require_packed: bool = False, balance: float | None = None
) -> Wrapped:
    """Probe a transformers model of any kind, and return a module from a micro-batch to its share of the step's loss.

    Call `backward` on each share, then step the optimizer. Once `torch.distributed` is set up, a share is multiplied by
    the world size, since data parallelism averages: wrap the result, not the model, in DDP or FSDP. It follows the
    caller's autocast. The model itself still works as before. `balance` is the coefficient of a mixture of experts'
    balance loss, in place of the config's.
    """
    return Wrapped(model, examine(model, require_packed=require_packed, balance=balance), z_loss)


def examine(model: PreTrainedModel, *, require_packed: bool = False, balance: float | None = None) -> Findings:
    """Probe a model that its owner has loaded, and leave it as it is."""
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise UserError(
            f"A {type(model).__name__} is no transformers model with a head. Give the one that AutoModelForCausalLM "
            "or AutoModelForMaskedLM loads, and put DDP around the result."
        )
    if hasattr(model, "_orig_mod"):
        raise UserError("This is the result of `torch.compile`. Give the model itself, whose layers may be compiled.")
    if any(isinstance(weight, DTensor) for weight in model.parameters()):
        raise UserError(f"This {type(model).__name__} is sharded. Give it whole; the result of `wrap` may be sharded.")
    if model.dtype not in DTYPES.values():
        raise UserError(f"This {type(model).__name__} is in {model.dtype}. Give it in float32, bfloat16 or float16.")
    with torch.inference_mode(False):
        probed = _probe_copy(model, kind_of(model), require_packed=require_packed, balance=balance)
    attention = attention_implementation(probed.packed.model)
    if attention not in (PACKED_ATTENTION, attention_implementation(model)):
        raise UserError(
            f"{type(model).__name__} passes the probe only with {attention} attention. "
            f'Load it with attn_implementation="{attention}".'
        )
    if probed.layout.padded:
        warn(f"{type(model).__name__} cannot be packed: {probed.result.reason}. Each micro-batch is padded instead.")
    packed = probed.packed
    has_packed_attention = attention == PACKED_ATTENTION
    return Findings(
        probed.result, probed.layout, packed.rule, packed.balance, has_packed_attention, probed.setup.patches
    )


def _probe_copy(model: PreTrainedModel, kind: ModelKind, *, require_packed: bool, balance: float | None) -> Probed:
    """Probe a copy of the first layers, so that the model and the caller's random generators stay as they are."""
    name = type(model).__name__
    layout = BatchLayout(defaults.MAX_LENGTH, barrier=rope_barrier(model.config), sharing=Sharing())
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
    longest = batch.shared.sequences.lengths.max() if batch.shared else batch.max_seqlen
    if positions and longest > positions:
        raise UserError(f"A sequence has {longest} tokens, and the model {positions} positions. Lower max_length.")
    rows = model.config.get_text_config().vocab_size
    if not batch.input_ids.is_cpu:  # Reading an id back would make the host wait for the device.
        return
    largest = int(batch.input_ids.max())
    if largest >= rows:
        raise UserError(
            f"The data has the id {largest}, and the model {rows} embeddings. Prepare it with its tokenizer."
        )
