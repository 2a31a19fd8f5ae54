"""Steps straight from raw files, with no store."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch
from torch.utils.data import get_worker_info

from padless.batching.assignment import BatchLayout
from padless.batching.listings import as_begun, fingerprint
from padless.batching.planned_batch import PlannedBatch
from padless.batching.states import check_encoding, check_format, check_identity, check_keys, encoded_counts
from padless.batching.step import AllGather, RankReport, Step, added, filler_origin
from padless.batching.worker_batches import CUT_GROUPS, WorkerBatch, worker_batches
from padless.config import defaults
from padless.config.options import DataOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.batches import BatchEncoder
from padless.data.preparing.chunks import Chunk, Records, Spot, assign_files, chunks
from padless.data.preparing.groups import digest
from padless.data.preparing.prepare import ENCODING_RULES, demonstrated_within, raw_inputs
from padless.data.preparing.stored_options import settings_of
from padless.errors import UserError, inform
from padless.files.inputs import TRAINING, Input, Use
from padless.planning.account import Account, counted
from padless.planning.data_spec import DataSpec
from padless.planning.draws import Purpose, order
from padless.planning.notes import Notes
from padless.planning.splitter import SplitSettings

STATE_FORMAT = 2
BUFFER_MB = 8.0
NO_LIMIT = 2**31 - 1  # A micro-batch's boundaries are int32.
DROPS_LISTED = 100


@dataclass(frozen=True)
class StreamSettings:
    """What decides a stream's steps, beside its data and its tokenizer."""

    max_length: int | None = None
    positions: int | None = None  # The model's. Without `max_length`, a chat is whole unless it is longer than this.
    step_tokens: int = defaults.CHAT_STEP_TOKENS
    seed: int = 0
    shuffle: bool = True
    buffer_mb: float = BUFFER_MB
    rank: int = 0
    world_size: int = 1
    group_by_prefix: bool = False


@dataclass(frozen=True)
class _Report:
    """What a rank tells the others of its part of a step."""

    rank: int
    batch: WorkerBatch  # Without its tokens.
    tokens: int
    micro_batches: RankReport

    @staticmethod
    def of(rank: int, batch: WorkerBatch, planned: Sequence[PlannedBatch]) -> "_Report":
        tokens = sum(int(sequences.sizes.sum()) for sequences in batch.sequences)
        return _Report(rank, replace(batch, sequences=[], tokens=[], places=[]), tokens, RankReport.of(planned))


def _by_group(reports: Sequence[_Report], size: int) -> list[RankReport]:
    """Return a report for each group of `size` neighbouring ranks."""
    groups = groupby(reports, lambda report: report.rank // size)
    return [RankReport.joined([report.micro_batches for report in group]) for _, group in groups]


class StreamReader:
    """Reads, encodes and cuts the data into steps, and keeps its place. Set `layout` and `device` before any step."""

    def __init__(
        self,
        spec: DataSpec,
        tokenizer: Tokenizer,
        options: DataOptions,
        settings: StreamSettings,
        use: Use = TRAINING,
        records: Records | None = None,
    ) -> None:
        """The data is the files that `options` name, or else what the function `records` gives each reader."""
        _check_streamable(options)
        tokenizer.check_template()
        max_length = defaults.max_length(settings.max_length, settings.positions, spec.max_length)
        self.rank = settings.rank
        self.world_size = settings.world_size
        self.layout = BatchLayout(max_length, in_order=not settings.shuffle)
        self.device = torch.device("cpu")
        self._options = options
        self._use = use
        self._has_limit = settings.max_length is not None
        self._seed = settings.seed if settings.shuffle else None
        self._tokens = math.ceil(settings.step_tokens / self.world_size)
        self._buffer_bytes = max(1, int(settings.buffer_mb * 2**20))
        self._source: Records | list[Input] = records or raw_inputs(options, use)
        files = [] if callable(self._source) else self._source
        for file in files:
            if file.stamp is None:
                raise UserError(f"{file.name}: cannot be read twice, as readers and resuming need. Save it as a file.")

        rules = spec.rules(tokenizer, options.document_end)
        self._encoder_for = partial(BatchEncoder, spec, rules, vocabulary=tokenizer.size)
        self.splitter = spec.splitter(
            SplitSettings(max_length, rules.start, rules.end, rules.split_settings(), settings.seed)
        )
        encoding = [spec.digests(tokenizer, options.document_end), settings_of(options)]
        if spec.identity():
            encoding.append(spec.identity())
        self.identity: dict[str, Any] = {
            "data": fingerprint(files),
            "encoding": digest(encoding),
            "max_length": max_length,
            "step_tokens": settings.step_tokens,
            "buffer_mb": settings.buffer_mb,
            "seed": self._seed,
            "group_by_prefix": settings.group_by_prefix,
            "world_size": self.world_size,
            **self.splitter.state_identity(),
        }
        if spec.streams_whole_chats and not self._has_limit:
            self._limit_chats(settings.positions or NO_LIMIT)
        else:
            self._limit_chats(max_length)
        self._state: dict[str, Any] = {"epoch": 0, "workers": None, "readers": {}, "counts": {}, "dropped": []}
        self._notes = Notes()

    def _limit_chats(self, length: int) -> None:
        self.identity["max_chat_length"] = length
        self._encode = self._encoder_for(demonstrated_within(self._options, length))
        self.splitter = replace(self.splitter, settings=replace(self.splitter.settings, max_chat_length=length))

    def worker_batches(self, worker: int = 0, workers: int = 1) -> Iterator[WorkerBatch]:
        """Yield one reader's part of each step, up to the end of the epoch."""
        if self._state["readers"] and self._state["workers"] != workers:
            raise UserError(
                f"The state was saved with {self._state['workers']} readers a rank, and there are {workers}."
            )
        # A DataLoader asks its workers in turn from the first, so that one stands in for the reader whose turn it is.
        positions = self._state["readers"].get(str(self.rank), {})
        epoch = self._state["epoch"]
        worker = (worker + positions.get("turn", 0)) % workers
        reader = self.rank * workers + worker
        file, record, taken, ahead = positions.get(str(worker), (0, 0, 0, 0))
        batches = worker_batches(
            self._chunks(reader, self.world_size * workers, epoch, (file, record)),
            taken,
            ahead,
            worker=worker,
            tokens=self._tokens,
            splitter=self.splitter,
            counters=(self._seed or 0, epoch, reader),
            shuffle=self._seed is not None,
            by_prefix=self.identity["group_by_prefix"],
        )
        for batch in batches:
            batch.workers = workers
            yield batch

    def _chunks(self, reader: int, readers: int, epoch: int, start: Spot = (0, 0)) -> Iterator[Chunk]:
        """Yield one reader's part of an epoch, encoded."""
        stripe = (0, 1)
        if callable(self._source):
            files = [Input("data", "data", rows=self._source(reader, readers))]
        else:
            assigned = assign_files([file.size for file in self._source], reader, readers)
            has_batches = any(file.batch for file in self._source)  # Whose sizes do not tell their records.
            if assigned is None or has_batches:  # Every reader takes some records of every file.
                assigned = list(range(len(self._source)))
                stripe = (reader, readers)
            if self._seed is not None:
                assigned = [assigned[place] for place in order(Purpose.FILE_ORDER, self._seed, epoch, assigned)]
            files = [self._source[number] for number in assigned]
        options = replace(self._options, workers=1) if get_worker_info() else self._options
        return chunks(files, stripe, start, self._encode, options, self._buffer_bytes)

    def steps_of(
        self, batches: Iterator[WorkerBatch], all_gather: AllGather, gather_group: AllGather = lambda value: [value]
    ) -> Iterator[Step]:
        """Yield the rest of the epoch. The ranks agree on each step, and one that has run out gets fillers.

        The neighbours that `gather_group` reaches each get the micro-batches of all, for context parallelism.
        """
        filler = PlannedBatch(self.splitter.filler(), filler_origin())
        while True:
            batch = next(batches, None)
            planned = batch.planned_batches(self.layout, filler) if batch else []
            own_report = _Report.of(self.rank, batch, planned) if batch else None
            reports = [report for report in all_gather(own_report) if report]
            for report in reports:
                self._advance(report.rank, report.batch)
            if self.rank == 0 and self._state["epoch"] == 0:
                self._notes.tell(self.ledger, is_whole=not reports)
                self._notes.tell_of_cut_groups(self._state["counts"].get(CUT_GROUPS, 0))
            if not reports:
                self._state |= {"epoch": self._state["epoch"] + 1, "readers": {}}
                return
            tokens = sum(report.tokens for report in reports)
            if tokens:
                of_neighbours = gather_group(planned)
                of_groups = _by_group(reports, len(of_neighbours))
                step = Step.of(list(chain(*of_neighbours)), of_groups, filler, tokens, self.layout, self.device)
                yield replace(step, stream_state=self.state_dict())

    def _advance(self, rank: int, batch: WorkerBatch) -> None:
        """Move the place of the reader that made this batch."""
        state = self._state
        state["workers"] = batch.workers
        positions = state["readers"].setdefault(str(rank), {})
        positions[str(batch.worker)] = batch.position
        positions["turn"] = (batch.worker + 1) % batch.workers
        if not state["epoch"]:
            state["counts"] = dict(Counter(state["counts"]) + batch.counts)
            state["dropped"] = (state["dropped"] + batch.dropped)[:DROPS_LISTED]

    @property
    def ledger(self) -> Account:
        """The account of the first epoch, as far as it has been read."""
        return counted(self._state["counts"])

    @property
    def dropped(self) -> list[dict[str, Any]]:
        """The first hundred dropped records, each with its file, line and reason."""
        return self._state["dropped"]

    def state_dict(self) -> dict[str, Any]:
        """Return plain JSON, the same on every rank. A step once yielded counts as done."""
        return {"format": STATE_FORMAT, "rules": ENCODING_RULES, **self.identity, **copy.deepcopy(self._state)}

    def load_state_dict(self, state: Mapping[str, Any], gather: AllGather | None = None) -> None:
        """Go on, on as many ranks and workers as saved the state. Each reads again from where its buffer began.

        If it was saved under other encoding rules, what it has read is encoded once more, and must count the same.
        With `gather`, which takes this rank's value and returns every rank's, the ranks share that work.
        """
        check_format(state, STATE_FORMAT)
        if state["format"] == 1:
            state = _from_format_1(state)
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
        """Return new counts of the chunks that the state has counted for a rank: those it used in the first epoch."""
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
        """Return the account of the first `size` bytes and the ids on which examples end, the same on every rank."""
        assert not callable(self._source)
        read = chunks(self._source, (0, 1), (0, 0), self._encode, replace(self._options, workers=1), size)
        batches = worker_batches(read, 0, 0, worker=0, tokens=1, splitter=self.splitter, counters=(), shuffle=False)
        counts = next(batches, WorkerBatch(0)).counts
        stop_ids = [int(name.removeprefix("stops/")) for name in counts if name.startswith("stops/")]
        return counted(counts), sorted(stop_ids)


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 does not say by which rules it encoded, has one limit for chats and documents, and no groups."""
    return {**state, "rules": None, "max_chat_length": state.get("max_length"), "group_by_prefix": False}


def _check_streamable(options: DataOptions) -> None:
    needs_store = {
        "--deduplicate": options.deduplicate,
        "--max-tokens": options.max_tokens,
        "--hold-out": options.hold_out,
    }
    for flag, value in needs_store.items():
        if value:
            raise UserError(f"{flag} needs a store, and a stream has none. Leave one of them out.")
