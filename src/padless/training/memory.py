"""Whether a model fits its devices, and how many tokens a pass can hold."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.batching.micro_batch import MicroBatch
from padless.config.commands import TrainConfig
from padless.config.options import Precision
from padless.distributed.parallelize import Parallel
from padless.errors import UserError
from padless.files.ranks import local_world_size
from padless.models.kinds import ModelKind
from padless.models.layers import layer_stack, trained_count
from padless.models.packed import PackedModel
from padless.models.probing.measure import probe_loss
from padless.models.source import ModelSource
from padless.models.weights import is_out_of_memory

GPU_MICRO_TOKENS = 32768
HEADROOM = 0.85  # Of a GPU's memory. The rest is lost between blocks of changing sizes.
_FIRST_TRIAL = {"cuda": 256}


def usual_micro_tokens(device: torch.device, precision: Precision, kind: ModelKind) -> int:
    if device.type == "cuda":
        return GPU_MICRO_TOKENS
    if precision == "bf16":  # What each pass spends on casting the weights then counts for more.
        return max(kind.cpu_micro_tokens, 2048)
    return kind.cpu_micro_tokens


def free_bytes(device: torch.device) -> int:
    """What this rank can still take."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    with suppress(OSError, ValueError):  # A container's limit, which may be the word max.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free // local_world_size()


def check_fit(
    source: ModelSource, weights: int, empty: Any, device: torch.device, states: int, shards: int, ranks: int
) -> None:
    """Before any weight is loaded. It counts only what is certain, so it refuses nothing that would fit."""
    stack, trained = layer_stack(empty), trained_count(empty)
    # While it computes, a rank holds one layer, and all that lies outside the layers, whole and with gradients.
    whole = _bytes(empty) - _bytes(stack) + max(map(_bytes, stack), default=0)
    state, free = _bytes(empty) + 4 * trained * states, free_bytes(device)
    if (needed := state // shards + whole * (shards > 1)) > free:
        enough = -(-state // max(1, free // 2 - whole))
        sharding = f"shard it over about {enough} GPUs (torchrun and --shard{'-size' * (1 < shards < ranks)})"
        is_plain = all(weight.ndim < 3 and "scales" not in name for name, weight in stack.named_parameters())
        can_adapt = is_plain and not source.options.from_scratch
        fitting = {
            sharding: free // 2 > whole,
            "pass --optimizer momentum": (_bytes(empty) + 4 * trained) // shards < free < state // shards,
            "pass --lora-rank 16 --frozen-dtype 4bit": can_adapt and weights < free,
        }
        remedies = [remedy for remedy, helps in fitting.items() if helps]
        raise UserError(
            f"{source.options.name}: its {weights / 1e9:.2f} billion weights need {needed / 1e9:.1f} GB on each rank "
            f"with their gradients and optimizer state, and {device} has {free / 1e9:.1f} GB free. "
            f"To make it fit, {', or '.join([*remedies, 'choose a smaller --model'])}."
        )


def _bytes(module: torch.nn.Module) -> int:
    """Of its weights and their gradients."""
    return sum(weight.nbytes * (1 + weight.requires_grad) for weight in module.parameters())


def fit_micro_tokens(
    parallel: Parallel, packed: PackedModel, layout: BatchLayout, device: torch.device, longest: int
) -> int:
    """The most, up to `layout.micro_tokens`, that fit on every rank, with gradients and optimizer state in place.

    Passes over the longest sequences are measured at doubling sizes, each of which the last two say will fit: running out
    of memory on purpose would leave the other ranks of a sharded model waiting. A CPU's passes are slow, so there only
    the first two sizes run.
    """
    on_gpu, size = device.type == "cuda", _FIRST_TRIAL.get(device.type, 16)
    wanted = max(layout.micro_tokens, longest)

    def peak(tokens: int) -> int:
        whole, rest = divmod(tokens, longest)
        sequences = packed.kind.random_batch(
            packed.model, np.array([longest] * whole + [rest] * (rest > 0)), np.random.default_rng(0)
        )
        return _peak(parallel, collate(sequences, {}, layout, device))

    parallel.module.train()
    peak(size)  # Makes the gradients, and whatever the libraries keep.
    before = peak(size)
    while True:
        used = peak(size := 2 * size)
        # Either measure counts the weights, which already have their memory.
        held = torch.cuda.memory_allocated(device) if on_gpu else 2 * before - used
        room = (free_bytes(device) + held) * (HEADROOM if on_gpu else 1)
        ours = size + int((room - used) * (size / 2) / max(1, used - before))
        fits, before = min(parallel.ranks.all_gather_object(ours)), used
        if not on_gpu or 2 * size > min(fits, wanted):
            break
    chosen = min(layout.micro_tokens, _rounded_down(max(fits, 16)))
    if on_gpu and max(chosen, longest) > size:
        peak(max(chosen, longest))  # So that memory runs out now if it ever will.
    elif not on_gpu and longest > fits:
        raise UserError(
            f"The longest sequence has {longest:,} tokens, and the free memory holds about {max(fits, 0):,}. "
            "Lower --max-length, or pass --activation-checkpointing."
        )
    parallel.clear_gradients()
    return chosen


def _rounded_down(tokens: int) -> int:
    """To a size that needs no filler."""
    return tokens - tokens % max(16, 1 << max(tokens.bit_length() - 4, 0))


def _peak(parallel: Parallel, batch: MicroBatch) -> int:
    """On a GPU, the allocator's peak in one pass. Elsewhere, the bytes that the pass keeps for its way back."""
    device, kept = batch.input_ids.device, dict[int, int]()

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        sums = parallel.module(batch, probe_loss)
    sums["loss"].backward()
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else sum(kept.values())


@contextmanager
def memory_advice(config: TrainConfig | None = None) -> Iterator[None]:
    """Turn a lack of memory into a refusal. Of a run's `config`, it advises only flags that have not been given."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        remedies = ["Lower --micro-tokens or --max-length"]
        if config and not config.machine.activation_checkpointing:
            remedies.append("pass --activation-checkpointing")
        if config and not config.lora.rank and not config.model.from_scratch:
            remedies.append("pass --lora-rank")
        if config and not config.machine.shard:
            remedies.append("pass --shard on several GPUs")
        raise UserError(f"The device is out of memory. {', or '.join(remedies)}.") from None
