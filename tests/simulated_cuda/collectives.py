"""NCCL's stand-in: gloo does the work, in a group that takes only the device's tensors."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_c10d = torch.library.Library("c10d", "IMPL")  # Its kernels last as long as it does.


def install() -> None:
    init_process_group = dist.init_process_group

    def init_with_stand_in(backend=None, *arguments, **keywords):
        init_process_group("cuda:gloo" if backend == "nccl" else backend, *arguments, **keywords)

    dist.init_process_group = init_with_stand_in
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP has no timer for this device.
    with warnings.catch_warnings(action="ignore"):  # Of replacing a kernel.
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            if name.startswith("c10d::"):
                _c10d.impl(name, _through_the_host(getattr(torch.ops.c10d, name.removeprefix("c10d::"))), "CUDA")


def _through_the_host(collective):
    def kernel(*arguments):
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        if not all(tensor.is_cuda for tensor in tensors):
            raise RuntimeError("Expected all tensors to be on the same device, but found cuda and cpu in a collective")
        copies = {tensor: tensor.to("cpu", non_blocking=True) for tensor in tensors}
        on_host = tree_map_only(Tensor, copies.get, arguments)
        result = collective(*tree_map_only(torch.ScriptObject, _for_the_host, on_host))
        dist.Work.unbox(tree_leaves(result)[-1]).wait()
        for tensor, copy in copies.items():
            tensor.data.copy_(copy, non_blocking=True)
        originals = {copy: tensor for tensor, copy in copies.items()}
        return tree_map_only(Tensor, originals.get, result)

    return kernel


def _for_the_host(argument: torch.ScriptObject) -> torch.ScriptObject:
    """A process group becomes one in which the device's back end takes the host's tensors."""
    if argument._type().name() != "ProcessGroup":
        return argument
    group = dist.ProcessGroup.unbox(argument)
    twin = dist.ProcessGroup(group.rank(), group.size())
    backend = group._get_backend(torch.device("cuda"))
    twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return twin.boxed()
