"""A stream for a training loop of the user's own."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from padless.batching.placement import all_gather_object, place_among_ranks
from padless.batching.step import Step
from padless.batching.stream import BUFFER_MB, StreamReader, StreamSettings
from padless.batching.worker_batches import WorkerBatch
from padless.config import defaults
from padless.config.commands import PrepareConfig
from padless.config.options import MaskingOptions, PlanOptions
from padless.config.parsing import from_keywords
from padless.config.tree import leaves
from padless.data.preparing.chunks import Records
from padless.data.preparing.prepare import tokenizer_for
from padless.errors import UserError
from padless.files.folders import fetched
from padless.files.inputs import from_python
from padless.files.paths import cache_folder
from padless.integrations.loader import PathLike, sharing_for, spec_with_masking
from padless.tasks.registry import check_data_flags


class Stream(StreamReader, IterableDataset[Step | WorkerBatch]):
    """Each iteration yields what is left of the current pass over the data, as steps like a `Loader`'s.

    `data` is paths, or a function from (reader, readers) to that reader's records. `options` are the flags of `padless
    prepare`, and those of masking. Without `max_length`, a chat is whole unless it is longer than `positions`, the
    model's. To read in the workers of a `DataLoader`, iterate over
    `stream.steps(DataLoader(stream, batch_size=None, num_workers=4))`.
    """

    def __init__(
        self,
        data: PathLike | Sequence[PathLike] | Records,
        *,
        tokenizer: PathLike,
        max_length: int | None = None,
        step_tokens: int = defaults.CHAT_STEP_TOKENS,
        micro_tokens: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = True,
        buffer_mb: float = BUFFER_MB,
        device: torch.device | str = "cpu",
        positions: int | None = None,
        group_by_prefix: bool = False,
        share_prefixes: bool = False,
        **options: Any,
    ) -> None:
        paths = ["-"] if callable(data) else _paths_of(data)
        plan = PlanOptions(
            max_length=max_length, step_tokens=step_tokens, buffer_mb=buffer_mb, group_by_prefix=group_by_prefix
        )
        if min(seed, micro_tokens or 0) < 0:
            raise UserError(f"seed is {seed} and micro_tokens {micro_tokens}. Give no negative number.")
        masking = {leaf.keyword: options.pop(leaf.keyword, None) for leaf in leaves(MaskingOptions)}
        config = from_keywords(PrepareConfig, {"data": paths, "tokenizer": "-", "out": "-", "workers": 1, **options})
        spec = spec_with_masking(config.task, masking)
        check_data_flags(config, spec)
        check_data_flags(plan, spec)
        name = fetched(os.fspath(tokenizer), cache_folder(config.cache_dir))
        loaded = tokenizer_for(name, config.data, spec, trust_remote_code=config.trust_remote_code)
        rank, world_size = place_among_ranks(rank, world_size)
        settings = StreamSettings(
            max_length=max_length,
            positions=positions,
            step_tokens=step_tokens,
            seed=seed,
            shuffle=shuffle,
            buffer_mb=buffer_mb,
            rank=rank,
            world_size=world_size,
            group_by_prefix=group_by_prefix,
        )
        super().__init__(spec, loaded, config.data, settings, records=data if callable(data) else None)
        self.device = torch.device(device)
        self.layout = replace(
            self.layout,
            micro_tokens=micro_tokens or self.layout.micro_tokens,
            sharing=sharing_for(spec, share_prefixes),
        )

    def __iter__(self) -> Iterator[Step | WorkerBatch]:
        worker = get_worker_info()
        if worker:
            return self.worker_batches(worker.id, worker.num_workers)
        return self.steps(self.worker_batches())

    def steps(self, loader: Iterable[WorkerBatch]) -> Iterator[Step]:
        """Yield steps from a `DataLoader` over this stream. The ranks agree on each step, so all must iterate."""
        if getattr(loader, "persistent_workers", False):
            raise UserError("Persistent workers would read the first pass again. Leave out persistent_workers.")
        if self.world_size != (dist.get_world_size() if dist.is_initialized() else 1):
            raise UserError(f"The {self.world_size} ranks must agree each step. Call init_process_group on all first.")
        has_no_workers = getattr(loader, "num_workers", None) == 0
        yield from self.steps_of(self.worker_batches() if has_no_workers else iter(loader), all_gather_object)


def _paths_of(data: PathLike | Sequence[PathLike]) -> Sequence[str]:
    paths, in_memory = from_python(data)
    if in_memory:
        raise UserError("A stream's records come from files, or from a function of (reader, readers). Give one.")
    return paths
