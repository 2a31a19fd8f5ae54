"""The memory that a device has free, and how many tokens a micro-batch is measured to hold in it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch

from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.batching.micro_batch import MicroBatch
from padless.config.commands import TrainConfig
from padless.config.options import Precision
from padless.distributed.alarm import RanOut
from padless.distributed.parallelize import Parallel
from padless.distributed.ranks import Ranks
from padless.errors import UserError
from padless.files.ranks import local_world_size
from padless.models.kinds import ModelKind
from padless.models.packed import PackedModel, Sums
from padless.models.probing.measure import probe_loss
from padless.models.weights import is_out_of_memory
from padless.nn.divergence import DivergenceSettings
from padless.training.estimate import HEADROOM
from padless.training.stopping import Stopped

GPU_MICRO_TOKENS = 32768
_FIRST_TRIAL_ON_GPU = 256  # Tokens.
_FIRST_TRIAL_ELSEWHERE = 16


class OutOfMemory(UserError):
    """Raised on every rank: a pass lacks memory. Weights and optimizer state are as the last step left them."""


def usual_micro_tokens(device: torch.device, precision: Precision, kind: ModelKind) -> int:
    """Return the default of --micro-tokens, before it is fitted to the free memory."""
    if device.type == "cuda":
        return GPU_MICRO_TOKENS
    if precision == "bf16":  # What each micro-batch spends on casting the weights then counts for more.
        return max(kind.cpu_micro_tokens, 2048)
    return kind.cpu_micro_tokens


def free_bytes(device: torch.device) -> int:
    """Return the memory that this rank can still take."""
    if device.type == "cuda":
        unreserved, _ = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return unreserved + cached
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    with suppress(OSError, ValueError):  # A container's limit, which may be the word max.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free // local_world_size()


def fit_micro_tokens(
    parallel: Parallel,
    packed: PackedModel,
    layout: BatchLayout,
    device: torch.device,
    longest: int,
    *,
    needs_headroom: bool,
) -> int:
    """Return the most tokens, up to `layout.micro_tokens`, that fit on every rank beside gradients and optimizer state.

    Micro-batches of the longest sequences are measured at doubling sizes, each of which the last two say will fit:
    running out of memory on purpose would part the ranks. A CPU is slow, so there only the first two sizes run.
    If by that measure the longest sequence does not fit, a GPU still tries it, unless it `needs_headroom`.
    """
    on_gpu = device.type == "cuda"
    tokens = _FIRST_TRIAL_ON_GPU if on_gpu else _FIRST_TRIAL_ELSEWHERE
    wanted = max(layout.micro_tokens, longest)

    def peak(tokens: int) -> int:
        full_sequences, remainder = divmod(tokens, longest)
        lengths = [longest] * full_sequences
        if remainder:
            lengths.append(remainder)
        sequences = packed.kind.random_batch(packed.model, np.array(lengths), np.random.default_rng(0))
        return _peak_bytes(parallel, collate(sequences, {}, layout, device))

    parallel.module.train()
    peak(tokens)  # Makes the gradients, and whatever the libraries keep.
    previous_peak = peak(tokens)
    while True:
        tokens *= 2
        current_peak = peak(tokens)
        # Either measure counts the weights, which already have their memory.
        if on_gpu:
            budget = (free_bytes(device) + torch.cuda.memory_allocated(device)) * HEADROOM
        else:
            peak_without_tokens = 2 * previous_peak - current_peak
            budget = free_bytes(device) + peak_without_tokens
        growth = max(1, current_peak - previous_peak)  # For the last `tokens / 2` tokens.
        fits_here = tokens + int((budget - current_peak) * (tokens / 2) / growth)
        fits = min(parallel.ranks.all_gather_object(fits_here))
        if not on_gpu or 2 * tokens > min(fits, wanted):
            break
        previous_peak = current_peak

    chosen = min(layout.micro_tokens, _rounded_down(max(fits, 16)))
    if longest > fits and (needs_headroom or not on_gpu):
        remedy = "" if hasattr(packed.model, "checkpointing_mode") else ", or pass --activation-checkpointing"
        raise OutOfMemory(
            f"The longest sequence has {longest:,} tokens, and the free memory holds about {max(fits, 0):,}. "
            f"Lower --max-length{remedy}."
        )
    if on_gpu and max(chosen, longest) > tokens:
        peak(max(chosen, longest))  # So that memory runs out now if it ever will.
    parallel.clear_gradients()
    return chosen


def _rounded_down(tokens: int) -> int:
    """Return the largest micro-batch size up to `tokens` that needs no filler."""
    return tokens - tokens % max(16, 1 << max(tokens.bit_length() - 4, 0))


def _peak_bytes(parallel: Parallel, batch: MicroBatch) -> int:
    """Run a micro-batch. Return the allocator's peak on a GPU, and elsewhere the bytes that were saved for backward."""
    device = batch.input_ids.device
    saved_bytes: dict[int, int] = {}  # By address, so that views count once.

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        sums = parallel.module(batch, _trial_loss)
    sums["loss"].backward()
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else sum(saved_bytes.values())


def _trial_loss(packed: PackedModel, batch: MicroBatch) -> Sums:
    """Return a loss that takes as much memory as a task's: with a teacher, the divergence from that."""
    if packed.teacher is None:
        return probe_loss(packed, batch)
    rows = packed.teacher.packed.model.config.get_text_config().vocab_size  # Random ids may be of unused rows.
    teacher_output = packed.teacher.run(replace(batch, input_ids=batch.input_ids % rows))
    return {"loss": packed.run(batch).divergence(teacher_output, DivergenceSettings()).total}


@contextmanager
def memory_advice(config: TrainConfig | None = None, kind: type[UserError] = UserError) -> Iterator[None]:
    """Turn a lack of memory into a refusal."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise kind(out_of_memory_advice(config)) from None


@contextmanager
def noticing_memory(ranks: Ranks, config: TrainConfig) -> Iterator[None]:
    """Raise any rank's lack of memory as `OutOfMemory`. All ranks enter the block, which must change no weight."""
    if ranks.alarm is None:
        with memory_advice(config, OutOfMemory):
            yield
        return
    try:
        with ranks.alarm.watching(agreed=Stopped):
            yield
    except RanOut as ran_out:
        raise OutOfMemory(out_of_memory_advice(config, f"The device of rank {ran_out.rank}")) from None


def out_of_memory_advice(config: TrainConfig | None, device: str = "The device") -> str:
    """Return the refusal's text. Of a run's `config`, it advises only flags that have not been given."""
    remedies = ["Lower --micro-tokens or --max-length"]
    if config and config.machine.checkpointing != "full":
        mode = "-mode full" if config.machine.checkpointing else ""
        remedies.append(f"pass --activation-checkpointing{mode}")
    if config and config.machine.checkpointing and config.machine.share_prefixes:
        remedies.append("pass --no-share-prefixes, as a long trunk's keys are not recomputed")
    if config and not config.lora.rank and not config.model.from_scratch:
        remedies.append("pass --lora-rank")
    if config and not config.machine.is_sharded:
        remedies.append("pass --shard on several GPUs")
    return f"{device} is out of memory. {', or '.join(remedies)}."
