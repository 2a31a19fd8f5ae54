"""Steps straight from raw files, with no store."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from padless.batching.assignment import BatchLayout
from padless.batching.listings import as_begun, fingerprint
from padless.batching.micro_batch import MicroBatch, collate
from padless.batching.prefetcher import Prefetcher
from padless.batching.states import check_encoding, check_format, check_identity, check_keys, encoded_counts
from padless.batching.step import FILLER, added, means
from padless.batching.worker_batches import WorkerBatch, shares
from padless.config import defaults
from padless.config.commands import PrepareConfig
from padless.config.options import DataOptions, MaskingOptions, PlanOptions
from padless.config.parsing import from_keywords
from padless.config.tree import leaves
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.batches import BatchEncoder
from padless.data.preparing.chunks import Chunk, Records, Spot, chunks, deal_files
from padless.data.preparing.groups import digest
from padless.data.preparing.prepare import ENCODING_RULES, demonstrated_within, raw_inputs, settings_of, tokenizer_for
from padless.errors import UserError, inform
from padless.files.folders import fetched
from padless.files.inputs import TRAINING, Input, Use, from_python
from padless.files.paths import cache_folder
from padless.integrations.loader import PathLike, place_among_ranks
from padless.planning.account import Account, counted
from padless.planning.draws import Purpose, order
from padless.planning.notes import Notes
from padless.planning.splitter import Causal, objective_for

STATE_FORMAT = 2
BUFFER_MB = 8.0
NO_LIMIT = 2**31 - 1  # A micro-batch's boundaries are int32.
DROPS_LISTED = 100


@dataclass(frozen=True)
class StreamStep:
    """`tokens` and `targets` are the whole step's. Iterating gives this rank's micro-batches."""

    batches: Sequence[MicroBatch]
    tokens: int
    counts: dict[str, int]
    device: torch.device
    state: dict[str, Any]

    @property
    def targets(self) -> int:
        return self.counts["loss"]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[MicroBatch]:
        return (replace(batch, counts=self.counts).to(self.device) for batch in self.batches)

    def figures(self, sums: Mapping[str, list[float]]) -> dict[str, Any]:
        return means(sums, self.counts)


class Stream(IterableDataset[Any]):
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
        tokenizer: PathLike | Tokenizer,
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
        use: Use = TRAINING,
        **options: Any,
    ) -> None:
        paths, given = (["-"], []) if callable(data) else from_python(data)
        if given:
            raise UserError("A stream's records come from files, or from a function of (reader, readers). Give one.")
        masks = {leaf.keyword: options.pop(leaf.keyword, None) for leaf in leaves(MaskingOptions)}
        masking = from_keywords(MaskingOptions, masks)
        config = from_keywords(PrepareConfig, {"data": paths, "tokenizer": "-", "out": "-", "workers": 1, **options})
        self._options, trusted = config.data, config.trust_remote_code
        if not isinstance(tokenizer, Tokenizer):
            name = fetched(os.fspath(tokenizer), cache_folder(config.cache_dir))
            tokenizer = tokenizer_for(name, config.data, config.task, trust_remote_code=trusted)
        _check_streamable(config.data)
        tokenizer.check_template()
        self.rank, self.world_size = place_among_ranks(rank, world_size)
        self._has_limit = max_length is not None
        max_length = defaults.max_length(max_length, positions, tokenizer.task)
        PlanOptions(max_length=max_length, step_tokens=step_tokens, buffer_mb=buffer_mb)  # Checks their ranges.
        if min(seed, micro_tokens or 0) < 0:
            raise UserError(f"seed is {seed} and micro_tokens {micro_tokens}. Give no negative number.")
        self.layout, self.device = BatchLayout(micro_tokens or max_length, in_order=not shuffle), torch.device(device)
        self._use = use
        self._source: Records | list[Input] = data if callable(data) else raw_inputs(config.data, use)
        rules, self._seed = tokenizer.rules(config.data.document_end), seed if shuffle else None
        self._objective = objective_for(tokenizer.task, max_length, rules.start, rules.end, rules.masks, masking, seed)
        self._encoder_for = partial(BatchEncoder, rules, vocabulary=tokenizer.size)
        self._tokens, self._buffer_bytes = -(-step_tokens // self.world_size), max(1, int(buffer_mb * 2**20))
        files = [] if callable(self._source) else self._source
        if unstamped := next((file for file in files if file.stamp is None), None):
            raise UserError(f"{unstamped.name}: cannot be read twice, as readers and resuming need. Save it as a file.")
        self.identity: dict[str, Any] = {
            "data": fingerprint(files),
            "encoding": digest([tokenizer.digests(config.data.document_end), settings_of(config.data)]),
            **{"max_length": max_length, "step_tokens": step_tokens, "buffer_mb": buffer_mb},
            **{"seed": self._seed, "world_size": self.world_size},
            **({"masking": [*asdict(masking).values(), seed]} if rules.masks else {}),
        }
        is_unlimited = isinstance(self._objective, Causal) and not self._has_limit
        self._limit_chats((positions or NO_LIMIT) if is_unlimited else max_length)
        self._state: dict[str, Any] = {"epoch": 0, "workers": None, "readers": {}, "counts": {}, "dropped": []}
        self._notes = Notes()

    def _limit_chats(self, length: int) -> None:
        self.identity["max_chat_length"] = length
        self._encode = self._encoder_for(demonstrated_within(self._options, length))
        if isinstance(self._objective, Causal):
            self._objective = replace(self._objective, max_chat_length=length)

    def __iter__(self) -> Iterator[Any]:
        if worker := get_worker_info():
            return self.shares(worker.id, worker.num_workers)
        return self.steps(self.shares())

    def shares(self, worker: int = 0, workers: int = 1) -> Iterator[WorkerBatch]:
        """One reader's part of each step, up to the end of the pass."""
        if self._state["readers"] and self._state["workers"] != workers:
            raise UserError(
                f"The state was saved with {self._state['workers']} readers a rank, and there are {workers}."
            )
        # A DataLoader asks its workers in turn from the first, so that one stands in for the reader whose turn it is.
        ours, epoch = self._state["readers"].get(str(self.rank), {}), self._state["epoch"]
        worker = (worker + ours.get("turn", 0)) % workers
        reader = self.rank * workers + worker
        file, record, taken, ahead = ours.get(str(worker), (0, 0, 0, 0))
        for share in shares(
            self._chunks(reader, self.world_size * workers, epoch, (file, record)),
            taken,
            ahead,
            worker=worker,
            tokens=self._tokens,
            objective=self._objective,
            layout=self.layout,
            counters=(self._seed or 0, epoch, reader),
            shuffle=self._seed is not None,
        ):
            share.workers = workers
            yield share

    def _chunks(self, reader: int, readers: int, epoch: int, start: Spot = (0, 0)) -> Iterator[Chunk]:
        """One reader's part of a pass, encoded."""
        stripe = (0, 1)
        if callable(self._source):
            files = [Input("data", "data", rows=self._source(reader, readers))]
        else:
            if (dealt := deal_files([file.size for file in self._source], reader, readers)) is None:
                dealt, stripe = list(range(len(self._source))), (reader, readers)
            drawn = range(len(dealt)) if self._seed is None else order(Purpose.FILE_ORDER, self._seed, epoch, dealt)
            files = [self._source[dealt[place]] for place in drawn]
        options = replace(self._options, workers=1) if get_worker_info() else self._options
        return chunks(files, stripe, start, self._encode, options, self._buffer_bytes)

    def steps(self, ours: Iterable[Any], gather: Callable[[Any], list[Any]] | None = None) -> Iterator[StreamStep]:
        """Agree each step's counts and passes among the ranks. One that has run out gets fillers until all have."""
        if getattr(ours, "persistent_workers", False):
            raise UserError("Persistent workers would read the first pass again. Leave out persistent_workers.")
        if not gather and self.world_size != (dist.get_world_size() if dist.is_initialized() else 1):
            raise UserError(f"The {self.world_size} ranks must agree each step. Call init_process_group on all first.")
        remaining = self.shares() if getattr(ours, "num_workers", None) == 0 else iter(ours)
        while True:
            share = next(remaining, None)
            told = (gather or _gather)(share and (self.rank, len(share.batches), replace(share, batches=[])))
            told = [item for item in told if item]
            for rank, _, theirs in told:
                self._note(rank, theirs)
            if self.rank == 0 and self._state["epoch"] == 0:
                self._notes.tell(self.ledger, is_whole=not told)
            if not told:
                self._state |= {"epoch": self._state["epoch"] + 1, "readers": {}}
                return
            if passes := max(count for _, count, _ in told):
                batches = share.batches if share else []
                batches += [collate(FILLER, {}, self.layout, torch.device("cpu"))] * (passes - len(batches))
                tokens, counts = sum(theirs.tokens for *_, theirs in told), added(theirs.terms for *_, theirs in told)
                yield StreamStep(batches, tokens, counts, self.device, self.state_dict())

    def _note(self, rank: int, share: WorkerBatch) -> None:
        state = self._state
        state["workers"], turn = share.workers, (share.worker + 1) % share.workers
        state["readers"].setdefault(str(rank), {}).update({str(share.worker): share.position, "turn": turn})
        if not state["epoch"]:
            state["counts"] = dict(Counter(state["counts"]) + share.counts)
            state["dropped"] = (state["dropped"] + share.dropped)[:DROPS_LISTED]

    @property
    def ledger(self) -> Account:
        """Of the first pass, as far as it has been read."""
        return counted(self._state["counts"])

    @property
    def dropped(self) -> list[dict[str, Any]]:
        """The first hundred dropped records, each with its file, line and reason."""
        return self._state["dropped"]

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, the same on every rank. A step once yielded counts as done."""
        return {"format": STATE_FORMAT, "rules": ENCODING_RULES, **self.identity, **copy.deepcopy(self._state)}

    def load_state_dict(self, state: Mapping[str, Any], gather: Callable[[Any], list[Any]] | None = None) -> None:
        """On as many ranks and workers as it was saved with. Each reads again from where its buffer began.

        If it was saved under other encoding rules, what it has read is encoded once more, and must count the same.
        With `gather`, which takes this rank's value and returns every rank's, the ranks share that work.
        """
        check_format(state, STATE_FORMAT)
        if state["format"] == 1:
            state = {**state, "rules": None, "max_chat_length": state.get("max_length")}
        check_keys(state, self.state_dict())
        if state["data"] != self.identity["data"] and not callable(self._source):
            use = as_begun(self._options, self._use, state["data"])
            self._source = raw_inputs(self._options, replace(use, is_quiet=True))
            self.identity["data"] = fingerprint(self._source)
        identity = dict(self.identity)
        if not self._has_limit:  # It goes on as it began.
            del identity["max_chat_length"]
        check_identity(state, identity)
        if state["rules"] != ENCODING_RULES:
            inform("Another padless began this stream. What it has read is encoded once more, to compare the counts.")
            ranks = [self.rank] if gather else range(self.world_size)
            counts = added(self._recounted(state, rank) for rank in ranks)
            check_encoding(state["counts"], added(gather(counts)) if gather else counts)
        self._limit_chats(state["max_chat_length"])
        self._state = copy.deepcopy({name: state[name] for name in self._state})

    def _recounted(self, state: Mapping[str, Any], rank: int) -> Counter[str]:
        """Of the chunks of a rank that the state has counted: those of the first pass that it has drawn on."""
        counts: Counter[str] = Counter()
        workers = state["workers"] or 0
        for worker in range(workers):
            position = state["readers"].get(str(rank), {}).get(str(worker), [])
            for chunk in self._chunks(rank * workers + worker, self.world_size * workers, 0):
                if not state["epoch"] and list(chunk.start) > position[:2]:
                    break
                counts += encoded_counts(chunk)
        return counts

    def sample(self, size: int = 2**18) -> tuple[Account, list[int]]:
        """The ledger of the data's beginning and the tokens on which its examples end, the same on every rank."""
        assert not callable(self._source)
        read = chunks(self._source, (0, 1), (0, 0), self._encode, replace(self._options, workers=1), size)
        settings: dict[str, Any] = {"objective": self._objective, "layout": self.layout, "shuffle": False}
        counts = next(shares(read, 0, 0, worker=0, tokens=1, counters=(), **settings), WorkerBatch(0)).counts
        return counted(counts), sorted(int(name[6:]) for name in counts if name.startswith("stops/"))


class StreamFeed(Prefetcher):
    """Pass after pass, for so many steps. A thread reads ahead, and the thread that trains agrees with the others."""

    def __init__(
        self, stream: Stream, steps: int, gather: Callable[[Any], list[Any]], watch: Callable[[], None]
    ) -> None:
        super().__init__((), watch)
        self._stream, self._left, self._gather = stream, steps, gather

    def __iter__(self) -> Iterator[Any]:
        while self._left:
            for step in self._stream.steps(self._ahead(self._stream.shares(), 2), self._gather):
                self._left -= 1
                yield step, self._watched(step, step.counts)
                if not self._left:
                    return


def _gather(ours: Any) -> list[Any]:
    if not dist.is_initialized():
        return [ours]
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), ours)
    return everyone


def _check_streamable(options: DataOptions) -> None:
    for name in ("deduplicate", "max_tokens", "hold_out"):
        if getattr(options, name):
            raise UserError(f"--{name.replace('_', '-')} needs a store, and a stream has none. Leave one of them out.")
