"""A model on several ranks: a copy on each, or spread over them by FSDP2."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from padless.config.options import TrainingMachineOptions
from padless.distributed.clock import Clock
from padless.distributed.ranks import Ranks
from padless.errors import UserError
from padless.models.devices import DTYPES
from padless.models.layers import checkpoint_activations, compile_layers, layer_stack, narrow_matrices
from padless.models.lazy import from_rows, on_meta, read_into, replace_weights
from padless.models.packed import PackedModel
from padless.models.weights import allocate, local


@dataclass(frozen=True)
class Parallel:
    """`module` is the only way in: called any other way, a model's gradients would silently stay on their rank."""

    module: nn.Module
    ranks: Ranks
    shards: int = 1  # The ranks that hold one copy between them.

    @property
    def copy(self) -> int:
        """Which copy this rank holds, or holds a part of."""
        return self.ranks.rank // self.shards

    @property
    def copies(self) -> int:
        return self.ranks.size // self.shards

    def of_ranks(self, values: Tensor) -> Tensor:
        """Return the values summed over all ranks, in place."""
        return self.ranks.all_reduce(values)

    def of_shards(self, values: Tensor) -> Tensor:
        """Return the values summed over the ranks that hold one copy of the model between them."""
        if self.shards == 1:
            return values
        share = 1 if self.copy == 0 else 0  # Every copy has the same values, which must count once.
        return self.ranks.all_reduce(values * share)

    def accumulating(self, *, last: bool) -> AbstractContextManager[None]:
        """Return the context for one micro-batch's forward and backward pass.

        DDP all-reduces in a step's last micro-batch alone. FSDP reduces in each, or a rank would hold whole gradients.
        """
        if isinstance(self.module, DistributedDataParallel) and not last:
            return self.module.no_sync()
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass, and book the wait for other ranks' gradients apart from it."""
        self.ranks.clock.enter("backward")
        if self.ranks.size > 1:
            # That wait is in autograd's final callbacks, so one that is queued before them marks where it begins.
            loss.register_hook(lambda _: Variable._execution_engine.queue_callback(self.ranks.clock.wait))
        loss.backward()

    def reshard(self) -> None:
        """Free the gathered weights that a forward pass alone leaves: the next would use them even if shards change."""
        if self.shards == 1:
            return
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def abandon_step(self) -> None:
        """Clear the gradients, and let DDP forget a forward pass whose backward pass will never come."""
        self.clear_gradients()
        if isinstance(self.module, DistributedDataParallel):
            self.module.reducer._reset_state()

    def clear_gradients(self) -> None:
        """Drop the gradients, or zero DDP's: they lie in its buckets, and once dropped would exist twice."""
        self.module.zero_grad(set_to_none=not isinstance(self.module, DistributedDataParallel))


def shard_choices(options: TrainingMachineOptions, ranks: int, machine_ranks: int) -> list[int]:
    """Return how many ranks may hold one copy of the model between them, the number with the least traffic first."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    if options.shard_size and options.shard_size not in divisors:
        raise UserError(
            f"--shard-size is {options.shard_size}, which does not divide the {ranks} ranks. Give one of "
            f"{', '.join(map(str, divisors))}."
        )
    if options.shard_size:
        return [options.shard_size]
    if not options.shard:
        return [1]
    whole_machines = [size for size in divisors if size > 1 and size % machine_ranks == 0]
    return whole_machines or [ranks]


def parallelize(
    packed: PackedModel, ranks: Ranks, device: torch.device, machine: TrainingMachineOptions, shards: int
) -> Parallel:
    """Make the model ready to train, by transforms of which each wraps those before it."""
    if machine.checkpointing:
        checkpoint_activations(packed.model, machine.checkpointing)
    if machine.compile:
        compile_layers(packed.model)
        packed.compiles_head = True
    if shards > 1:
        return _sharded(packed, ranks, shards, device)
    return _replicated(packed.to(device), ranks)


def _replicated(packed: PackedModel, ranks: Ranks) -> Parallel:
    if ranks.size == 1:
        return Parallel(packed, ranks)
    # A resumed run must round as the unbroken one does. Looking for unused weights keeps the buckets as they are after
    # the first step, and the hook divides a new gradient as it does one that already lies in its bucket.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.13 renames the argument.
        wrapped = DistributedDataParallel(
            packed, broadcast_buffers=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )
    wrapped.register_comm_hook(dist.group.WORLD, allreduce_hook)
    return Parallel(wrapped, ranks)


def _sharded(packed: PackedModel, ranks: Ranks, shards: int, device: torch.device) -> Parallel:
    """Spread a model whose weights are lazy, and read this rank's rows of each."""
    settings = vars(packed.model.config) | vars(packed.model.config.get_text_config())
    layerdrops = " and ".join(name for name, value in settings.items() if name.endswith("layerdrop") and value)
    if layerdrops:
        raise UserError(
            f"This model skips layers at random, for which shards would wait. Set {layerdrops} to 0 in its config."
        )
    unread = dict(packed.named_parameters())
    replace_weights(packed, on_meta)
    mesh = init_device_mesh(device.type, (ranks.size // shards, shards), mesh_dim_names=("copies", "shards"))
    assert ranks.alarm
    ranks.alarm.groups.update(mesh.get_all_groups())
    _apply_fsdp(packed, mesh if shards < ranks.size else mesh["shards"], ranks.clock)
    reduce_unused = getattr(packed, "set_reduce_scatter_unused_params", None)
    if reduce_unused:
        reduce_unused(True)
    elif _has_expert_modules(packed):
        raise UserError("Sharding a model whose experts are separate modules needs torch 2.13. Upgrade torch.")
    allocate(packed, device)
    ranks.run_on_all_ranks(lambda: _read_shards(packed, unread, mesh.get_local_rank("shards"), shards))
    return Parallel(packed, ranks, shards)


def _apply_fsdp(packed: PackedModel, mesh: DeviceMesh, clock: Clock) -> None:
    """Make each layer a unit that is gathered for the length of its pass, and all the rest one for the whole pass.

    In half precision a layer's unit is just its matrices, which are gathered in that type. Autocast would round them
    to it anyway, so sharding changes no arithmetic. Norms and biases must stay in fp32, and so join the rest.
    """
    layers = layer_stack(packed.model)
    matrices = narrow_matrices(packed.model) if packed.precision != "fp32" else set()
    if matrices:
        fully_shard(packed, mesh=mesh, ignored_params=matrices)  # First: it would not look inside a unit.
        others = set(packed.parameters()) - matrices
        policy = MixedPrecisionPolicy(DTYPES[packed.precision], reduce_dtype=torch.float32, cast_forward_inputs=False)
        for layer in layers:
            fully_shard(layer, mesh=mesh, mp_policy=policy, ignored_params=others)
    else:
        for module in (*layers, packed):
            fully_shard(module, mesh=mesh)
    for module in (*layers, packed):
        _time_collectives(module, clock)


def _has_expert_modules(packed: PackedModel) -> bool:
    return any(isinstance(module, nn.ModuleList) for layer in layer_stack(packed.model) for module in layer.modules())


def _read_shards(model: nn.Module, unread: Mapping[str, Tensor], shard: int, shards: int) -> None:
    """Fill this rank's part of each weight. FSDP splits the rows as `torch.chunk` does."""
    for name, weight in model.named_parameters():
        own = local(weight.detach())
        start = shard * math.ceil(len(weight) / shards)
        if len(own):
            read_into(own, unread[name], slice(start, start + len(own)))


def _time_collectives(module: nn.Module, clock: Clock) -> None:
    """Book FSDP's all-gathers and reduce-scatters as waiting, by hooks on either side of its own.

    Those lie on the module, and on the tensors that enter and leave it.
    """
    module.register_forward_pre_hook(_timing_hook(in_forward=clock.wait), prepend=True)
    module.register_forward_pre_hook(_timing_hook(in_forward=clock.resume, in_backward=clock.wait))
    module.register_forward_hook(_timing_hook(in_backward=clock.wait), prepend=True)
    module.register_forward_hook(_timing_hook(in_backward=clock.resume))


def _timing_hook(
    in_forward: Callable[[], None] | None = None, in_backward: Callable[[], None] | None = None
) -> Callable[..., None]:
    """Return a forward hook or pre-hook that calls `in_forward`, and `in_backward` once gradients reach that point."""

    def hook(_module: nn.Module, *inputs_and_output: object) -> None:
        if in_forward:
            in_forward()
        if not in_backward:
            return
        for leaf in tree_leaves(inputs_and_output[-1]):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(lambda _: in_backward())
                return

    return torch.compiler.disable(hook)


def gathered(tensors: dict[str, Tensor], ranks: Ranks) -> dict[str, Tensor]:
    """Return the tensors whole on rank 0, with the sharded ones on its host. All ranks call this; others get none."""
    whole_tensors = {}
    for name, tensor in tensors.items():
        is_sharded = isinstance(tensor, DTensor)
        whole = tensor.detach().full_tensor() if is_sharded else tensor.detach()  # type: ignore[attr-defined]
        if ranks.rank == 0:
            whole_tensors[name] = whole.cpu() if is_sharded else whole
    return whole_tensors


def run_with_whole(
    function: Callable[[dict[str, Tensor]], None], tensors: dict[str, Tensor], dtype: torch.dtype, ranks: Ranks
) -> None:
    """Call `function` on rank 0 with the tensors. A sharded one is lazy, and is gathered in `dtype` when it is read.

    All ranks call this, and the others send what rank 0 asks for until it is done.
    """

    def gather(name: str) -> Tensor:
        return tensors[name].detach().to(dtype).full_tensor()  # type: ignore[attr-defined]

    def ask_for(name: str, rows: slice) -> Tensor:
        ranks.run_on_rank_zero(lambda: name)
        return gather(name)[rows].cpu()

    if ranks.rank != 0:
        while name := ranks.run_on_rank_zero(str):
            gather(name)
        return
    whole = dict(tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            whole[name] = from_rows(partial(ask_for, name), torch.empty(tensor.shape, dtype=dtype, device="meta"))
    ranks.run_on_rank_zero(lambda: function(whole))  # Its end, or its error, is the last that the others hear.
