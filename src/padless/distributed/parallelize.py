"""A model on several ranks: a copy on each, or spread over them by FSDP2."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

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
        return self.ranks.all_reduce(values)

    def of_shards(self, values: Tensor) -> Tensor:
        return values if self.shards == 1 else self.ranks.all_reduce(values * (self.copy == 0))

    def accumulating(self, *, last: bool) -> AbstractContextManager[None]:
        """Copies reduce once, in a step's last pass. Shards do in every pass, or each would hold whole gradients."""
        return self.module.no_sync() if isinstance(self.module, DistributedDataParallel) and not last else nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Gradients are waited for in autograd's last callbacks. One that is queued sooner marks where that begins."""
        self.ranks.clock.enter("backward")
        if self.ranks.size > 1:
            loss.register_hook(lambda _: Variable._execution_engine.queue_callback(self.ranks.clock.wait))
        loss.backward()

    def reshard(self) -> None:
        """A pass with no way back leaves whole weights behind, which the next would use even if the shards change."""
        for module in self.module.modules() if self.shards > 1 else ():
            if isinstance(module, FSDPModule):
                module.reshard()

    def clear_gradients(self) -> None:
        """Those of copies lie in the buffers that are reduced; dropped, they would exist twice in the next step."""
        self.module.zero_grad(set_to_none=not isinstance(self.module, DistributedDataParallel))


def shard_count(options: TrainingMachineOptions, ranks: int) -> int:
    if options.shard_size and ranks % options.shard_size:
        raise UserError(
            f"--shard-size is {options.shard_size}, which does not divide the {ranks} ranks. Give one that does."
        )
    return options.shard_size or (ranks if options.shard else 1)


def parallelize(
    packed: PackedModel, ranks: Ranks, device: torch.device, shards: int, weights: dict[str, Tensor]
) -> Parallel:
    """Put the model on its ranks, to be trained. One that is sharded must be empty, and rank 0 must give `weights`."""
    if shards > 1:
        return _sharded(packed, weights, ranks, shards, device)
    return _replicated(packed.to(device), ranks)


def _replicated(packed: nn.Module, ranks: Ranks) -> Parallel:
    if ranks.size == 1:
        return Parallel(packed, ranks)
    # A resumed run must round as the unbroken one does. Looking for unused weights keeps the buckets as they are after
    # the first step, and the hook divides a new gradient as it does one that already lies in its bucket.
    settings: dict[str, Any] = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.13 renames the argument.
        wrapped = DistributedDataParallel(packed, broadcast_buffers=False, **settings)
    wrapped.register_comm_hook(dist.group.WORLD, allreduce_hook)
    return Parallel(wrapped, ranks)


def _sharded(packed: Any, weights: dict[str, Tensor], ranks: Ranks, shards: int, device: torch.device) -> Parallel:
    """Spread an empty model, and fill it a tensor at a time from rank 0's `weights`, which lie on its host."""
    if getattr(packed.model.config.get_text_config(), "layerdrop", 0):
        raise UserError(
            "This model skips layers at random, for which shards would wait. Set layerdrop to 0 in its config."
        )
    mesh = init_device_mesh(device.type, (ranks.size // shards, shards), mesh_dim_names=("copies", "shards"))
    for module in (*layer_stack(packed.model), packed):
        fully_shard(module, mesh=mesh if shards < ranks.size else mesh["shards"])
        _time_exchanges(module, ranks.clock)
    if hasattr(packed, "set_reduce_scatter_unused_params"):
        packed.set_reduce_scatter_unused_params(True)
    elif any(isinstance(inner, nn.ModuleList) for layer in layer_stack(packed.model) for inner in layer.modules()):
        raise UserError("Sharding a model whose experts are separate modules needs torch 2.13. Upgrade torch.")
    allocate(packed, device)
    # A tensor that has two names is filled under the first: torch leaves the second whole where a module is shared.
    firsts = {name for name, _ in (*packed.model.named_parameters(), *packed.model.named_buffers())}
    assert ranks.rank or all(name in weights for name, _ in packed.model.named_parameters())
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    set_model_state_dict(packed.model, {name: weights[name] for name in weights if name in firsts}, options=options)
    return Parallel(packed, ranks, shards)


def _time_exchanges(module: nn.Module, clock: Clock) -> None:
    """FSDP gathers and reduces in hooks of its own, on the module and on the tensors that enter and leave it."""

    def hook(now: Callable[[], None] | None, on_the_way_back: Callable[[], None] | None) -> Any:
        def run(_module: nn.Module, *values: Any) -> None:
            if now:
                now()
            tensors = (leaf for leaf in tree_leaves(values[-1]) if isinstance(leaf, Tensor) and leaf.requires_grad)
            if on_the_way_back and (first := next(tensors, None)) is not None:
                first.register_hook(lambda _: on_the_way_back())

        return torch.compiler.disable(run)

    module.register_forward_pre_hook(hook(clock.wait, None), prepend=True)
    module.register_forward_pre_hook(hook(clock.resume, clock.wait))
    module.register_forward_hook(hook(None, clock.wait), prepend=True)
    module.register_forward_hook(hook(None, clock.resume))


def gathered(tensors: dict[str, Tensor], ranks: Ranks) -> dict[str, Tensor]:
    """Those that are sharded come whole to rank 0's host. Every rank calls this, and the others get none."""
    found = {}
    for name, tensor in tensors.items():
        whole = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
        if not ranks.rank:
            found[name] = whole.cpu() if isinstance(tensor, DTensor) else whole
    return found
