"""A model on several ranks: a copy on each, or spread over them by FSDP2."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from padless.config.options import TrainingMachineOptions
from padless.distributed.clock import Clock
from padless.distributed.ranks import Ranks
from padless.errors import UserError
from padless.models.layers import layer_stack
from padless.models.packed import PackedModel
from padless.models.weights import allocate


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


def shard_count(options: TrainingMachineOptions, ranks: int) -> int:
    """Return the number of ranks that hold one copy of the model between them."""
    if options.shard_size and ranks % options.shard_size:
        raise UserError(
            f"--shard-size is {options.shard_size}, which does not divide the {ranks} ranks. Give one that does."
        )
    if options.shard_size:
        return options.shard_size
    return ranks if options.shard else 1


def parallelize(
    packed: PackedModel, ranks: Ranks, device: torch.device, shards: int, weights: dict[str, Tensor]
) -> Parallel:
    """Put the model on its ranks, to be trained. One that is sharded must be empty, and rank 0 must give `weights`."""
    if shards > 1:
        return _sharded(packed, weights, ranks, shards, device)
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


def _sharded(
    packed: PackedModel, weights: dict[str, Tensor], ranks: Ranks, shards: int, device: torch.device
) -> Parallel:
    """Spread an empty model, and fill it a tensor at a time from rank 0's `weights`, which lie on its host."""
    if getattr(packed.model.config.get_text_config(), "layerdrop", 0):
        raise UserError(
            "This model skips layers at random, for which shards would wait. Set layerdrop to 0 in its config."
        )
    mesh = init_device_mesh(device.type, (ranks.size // shards, shards), mesh_dim_names=("copies", "shards"))
    for module in (*layer_stack(packed.model), packed):
        fully_shard(module, mesh=mesh if shards < ranks.size else mesh["shards"])
        _time_collectives(module, ranks.clock)
    reduce_unused = getattr(packed, "set_reduce_scatter_unused_params", None)
    if reduce_unused:
        reduce_unused(True)
    elif _has_expert_modules(packed):
        raise UserError("Sharding a model whose experts are separate modules needs torch 2.13. Upgrade torch.")
    allocate(packed, device)
    _broadcast_weights(packed.model, weights, ranks)
    return Parallel(packed, ranks, shards)


def _has_expert_modules(packed: PackedModel) -> bool:
    return any(isinstance(module, nn.ModuleList) for layer in layer_stack(packed.model) for module in layer.modules())


def _broadcast_weights(model: nn.Module, weights: dict[str, Tensor], ranks: Ranks) -> None:
    assert ranks.rank != 0 or all(name in weights for name, _ in model.named_parameters())
    # A tensor that has two names is filled under the first: torch leaves the second whole where a module is shared.
    first_names = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    set_model_state_dict(model, {name: weights[name] for name in weights if name in first_names}, options=options)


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
