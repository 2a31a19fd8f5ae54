"""A run's data: stores, mixed and planned, or a stream. The trainer makes the same calls on both."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from padless.batching.assignment import BatchLayout, imbalance
from padless.batching.listings import as_begun
from padless.batching.placement import place_among_ranks
from padless.batching.prefetcher import StepBatches, prefetch, prefetch_steps
from padless.batching.step import Step, read_step
from padless.batching.stream import BUFFER_MB, StreamReader, StreamSettings
from padless.config import defaults
from padless.config.commands import TrainConfig
from padless.config.options import MOST_EPOCHS, DataOptions, HeldOutOptions, PlanOptions, SourceOptions
from padless.data.encoding.encoder import PLAIN_CHATS
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.opening import alike
from padless.data.preparing.served import Encoding
from padless.data.store.manifest import Ledger
from padless.distributed.ranks import Ranks
from padless.errors import UserError, naming, warn
from padless.planning.account import Data, overlap, select
from padless.planning.data_spec import DataSpec
from padless.planning.hold_out import HoldOut, Untrained
from padless.planning.mixture import Mixture, MixturePlan, Part, epochs_by_label
from padless.planning.plan import Plan
from padless.planning.sequences import Sequences
from padless.planning.splitter import Splitter
from padless.tasks.task import HeldOutSet
from padless.training.held_out import HELD_OUT, naming_set, open_sets, split_sets
from padless.training.precomputed import Precomputed
from padless.training.stores import Stores

TOLERATED_IMBALANCE = 1.1
LEAST_SHARED_EFFICIENCY = 0.6  # Of ranks that share prefixes: their speed-up over their number.


@dataclass(frozen=True)
class DataRequest:
    """The part of a run's config that says what it reads, and in which order."""

    data: DataOptions
    sources: Sequence[SourceOptions]
    held_out: HeldOutOptions
    plan: PlanOptions
    seed: int
    skip_steps: int
    positions: int | None  # The most tokens that the model takes, if that is known.

    @staticmethod
    def of(config: TrainConfig, positions: int | None) -> "DataRequest":
        sources = config.sources or ()
        return DataRequest(config.data, sources, config.eval, config.plan, config.seed, config.skip_steps, positions)

    @property
    def limit(self) -> int | None:
        return self.plan.max_length or self.positions


class DataSource(ABC):
    spec: DataSpec  # With what it has learned of the training data.
    splitter: Splitter
    ledgers: list[Ledger]  # Of each source. A stream's is of a sample.
    encodings: list[Encoding]
    stop_ids: list[int]
    digest: list[Any]  # What a resumed run must find again.
    options: PlanOptions  # With every default filled in.
    max_length: int
    longest: int  # The most tokens that must share a micro-batch.
    step_tokens: int
    epoch_steps: int | None
    held_out: dict[str, HeldOutSet]
    eval_options: DataOptions  # By which further held-out files are encoded.
    precomputed = Precomputed()  # What a run has its steps given. Only a store's can be.

    @abstractmethod
    def steps(self, numbers: range, layout: BatchLayout, device: torch.device, ranks: Ranks) -> Generator[StepBatches]:
        """Return this rank's part of the plan's steps with these numbers."""

    @abstractmethod
    def account(self) -> dict[str, Any]:
        """Return what became of the records and tokens, under the keys of run.json."""

    def stream_state(self) -> dict[str, Any] | None:
        """Return the place that `resume` takes."""
        return None

    def resume(self, stream_state: dict[str, Any], ranks: Ranks) -> None:
        """Go to a saved place. In a store, a step's number is enough."""
        return None

    def also_trained(self, held_out: Data) -> int | None:
        """Return how many of the held-out examples are among the training examples, if that can be told."""
        return None

    def passes(self, steps: int) -> list[float]:
        """Return how many times so many steps read each source, if that can be told."""
        return []

    def overlaps(self) -> dict[str, int | None]:
        return {name: self.also_trained(held_out.data) for name, held_out in self.held_out.items()}

    def held_out_accounts(self, overlaps: dict[str, int | None]) -> dict[str, Any]:
        accounts = {name: held_out.data.account.to_json() for name, held_out in self.held_out.items()}
        return {name: account | {"also_in_training": overlaps[name]} for name, account in accounts.items()}

    def used_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer with the plain format as its chat template, if chats were written in that."""
        if any(PLAIN_CHATS in ledger.notes for ledger in self.ledgers):
            return tokenizer.with_template(None, self.eval_options.document_end)
        return tokenizer

    def last_step(self, offset: int) -> int:
        """Return the step at which the first of the run's limits is reached."""
        options = self.options
        limits = [options.steps] if options.steps else []
        if options.tokens:
            limits.append(-(-options.tokens // self.step_tokens))
        if options.epochs and self.epoch_steps:
            limits.append(options.epochs * self.epoch_steps - offset)
        steps = min(limits)
        passes = max(self.passes(steps), default=0)
        if passes >= MOST_EPOCHS:
            raise UserError(f"This run would read its data {passes:,.0f} times over. Lower --tokens or --steps.")
        return steps


def open_data_source(request: DataRequest, stores: Stores) -> DataSource:
    defaults.max_length(request.plan.max_length, request.positions)  # Refuses too high a limit before data is read.
    return StreamSource(request, stores) if request.plan.stream else StoreSource(request, stores)


class StoreSource(DataSource):
    def __init__(self, request: DataRequest, stores: Stores) -> None:
        sources: Sequence[SourceOptions | None] = request.sources or [None]
        hold_outs = [_open_source(request, source, stores) for source in sources]
        self.spec = spec = stores.spec.for_stores([hold_out.store for hold_out in hold_outs])
        self.eval_options = request.data if request.sources else alike(hold_outs[0].store, request.data)
        sets = open_sets(request.held_out, request.sources, self.eval_options, stores, request.limit)
        every_store = [hold_out.store for hold_out in hold_outs] + [opened.store for opened in sets.values()]
        self.max_length = spec.max_length_for(every_store, request.plan.max_length, request.positions)

        self.held_out = {}
        untrained = Untrained.of(hold_outs)
        parts = []
        for source, hold_out in zip(sources, hold_outs, strict=True):
            with _naming_source(source):
                parts.append(self._split(source, hold_out, spec, request.seed, untrained))
        for name in sets.keys() & self.held_out.keys():
            with naming_set(name):
                raise UserError("Some of the training data is held out under this name. Give --eval-data NAME=PATH.")
        self.held_out |= split_sets(sets, spec, self.max_length)

        manifests = [part.data.store.manifest for part in parts]
        self.mixture = Mixture(parts)
        self.splitter = self.mixture.splitter
        self.longest = self.mixture.longest
        self.ledgers = [manifest.ledger for manifest in manifests]
        self.encodings = [Encoding.of(manifest) for manifest in manifests]
        self.stop_ids = list(dict.fromkeys(stop for manifest in manifests for stop in manifest.stop_ids))
        self.digest = [_part_digest(part, hold_out) for part, hold_out in zip(parts, hold_outs, strict=True)]

        given = replace(request.plan, max_length=self.max_length)
        epoch_tokens = self.mixture.tokens(given.shares_of)
        if request.sources and epoch_tokens and not (given.epochs or given.steps or given.tokens):
            given = replace(given, epochs=1)  # The sources' repeats say how often each is read.
        self.options = self.mixture.with_defaults(given, spec.plan_defaults(self.ledgers))
        self.plan: Plan | MixturePlan = self.mixture.plan(self.options, request.seed)
        self.epoch_steps = self.plan.epoch_steps
        self.step_tokens = self.plan.step_tokens

    def _split(
        self, source: SourceOptions | None, hold_out: HoldOut, spec: DataSpec, seed: int, untrained: Untrained
    ) -> Part:
        """Return a store's part of the mixture. What it holds out goes into `held_out`."""
        store = hold_out.store
        if hold_out.share:
            held = select(store, spec.store_splitter(store, self.max_length), hold_out=hold_out.share, held=True)
            self.held_out[source.name if source else HELD_OUT] = HeldOutSet(held)
        splitter = spec.store_splitter(store, self.max_length, seed)
        data = select(store, splitter, hold_out=hold_out.share, untrained=untrained)
        if source is None:
            return Part(data)
        return Part(data, source.name, source.label or source.name, source.share, source.repeats)

    def steps(self, numbers: range, layout: BatchLayout, device: torch.device, ranks: Ranks) -> Generator[StepBatches]:
        place = ranks.reading.data_parallel(ranks.context.size)

        def read(number: int) -> Step:
            sequences = self.plan.step(number)
            step = self.precomputed.added_to(read_step(self.mixture, sequences, layout, device, *place))
            if number == numbers.start and step.speed_up and step.speed_up < LEAST_SHARED_EFFICIENCY * place.size:
                warn(
                    f"a step of {step.tokens:,} tokens has few prefixes for {ranks.size} ranks. Several compute the "
                    f"same ones, so they are only about {step.speed_up:.1f} times as fast as one. Raise --step-tokens."
                )
            return replace(step, label_totals=self._label_totals(sequences, number))

        first = self.plan.step(numbers.start)
        slowest = imbalance(first, layout, place.size)
        if slowest > TOLERATED_IMBALANCE:
            warn(
                f"a step of {first.sizes.sum():,} tokens in {len(first):,} sequences is too small for {ranks.size} "
                f"ranks, which will idle {1 - 1 / slowest:.0%} of the time. Raise --step-tokens or lower --max-length."
            )
        return prefetch_steps(map(read, numbers))

    def _label_totals(self, sequences: Sequences, number: int) -> dict[str, dict[str, float]]:
        labels = self.mixture.labels
        if not labels:
            return {}
        tokens = np.bincount(self.mixture.label_of(sequences.examples), sequences.sizes, len(labels))
        epochs = epochs_by_label(self.mixture, self.plan, number + 1)
        return {label: {"tokens": int(tokens[n]), "epochs": epochs[n]} for n, label in enumerate(labels)}

    def also_trained(self, held_out: Data) -> int:
        return overlap(held_out, [part.data for part in self.mixture.parts])

    def passes(self, steps: int) -> list[float]:
        return self.plan.passes(steps) if isinstance(self.plan, MixturePlan) else [steps / self.plan.epoch_steps]

    def account(self) -> dict[str, Any]:
        accounts = {part.name: part.data.account.to_json() for part in self.mixture.parts}
        return {"sources": accounts} if self.mixture.labels else {"data": accounts[""]}


class StreamSource(DataSource):
    def __init__(self, request: DataRequest, stores: Stores) -> None:
        _check_streamable(request)
        self.spec = spec = stores.spec
        plan = request.plan
        use = stores.training
        if stores.fingerprint and stores.keeps_files:
            use = as_begun(request.data, use, stores.fingerprint)
        # The tokenizer has the template already, and the stream's identity has that, not the name of its file.
        data = replace(request.data, chat_template=None)
        settings = StreamSettings(plan.max_length, request.positions, buffer_mb=plan.buffer_mb or BUFFER_MB)

        sampler = StreamReader(spec, stores.tokenizer, data, settings, use)
        sample, self.stop_ids = sampler.sample()
        if sample.tally.pairs and sample.tally.examples == 1:  # Pairs are drawn within a buffer, which holds more.
            buffer, _ = sampler.sample(int(settings.buffer_mb * 2**20))
            sampler.splitter.check(buffer.tally, data.paths[0], "data")
        if not sample.tally.targets:
            raise UserError(f"{data.paths[0]}: has no target to train on. `padless prepare` says what becomes of it.")
        self.ledgers = [sample.ledger]
        self.encodings = [Encoding(sample.ledger, data.template_args or (), data.document_end)]

        self.eval_options = request.data
        self.held_out = {}
        sets = open_sets(request.held_out, (), self.eval_options, stores, request.limit)
        if sets:
            limit = spec.max_length_for([opened.store for opened in sets.values()], plan.max_length, request.positions)
            self.held_out = split_sets(sets, spec, limit)

        usual_length = sampler.identity["max_length"]
        self.max_length = sampler.identity["max_chat_length"]
        self.longest = usual_length * _sequences_at_once(sampler.splitter, sample.ledger)
        # Where chats may be longer than documents, no one number would make this run again.
        given = replace(plan, max_length=usual_length if usual_length == self.max_length else None)
        self.options = defaults.plan(given, spec.plan_defaults(self.ledgers), tokens=None, longest=usual_length)
        self.epoch_steps = None
        self.step_tokens = self.options.step_tokens or 0

        rank, world_size = place_among_ranks(None, None)
        settings = replace(
            settings,
            step_tokens=self.step_tokens,
            seed=request.seed,
            shuffle=plan.shuffle,
            group_by_prefix=plan.group_by_prefix,
            rank=rank,
            world_size=world_size,
        )
        self.stream = StreamReader(spec, stores.tokenizer, data, settings, replace(use, is_quiet=True))
        self.splitter = self.stream.splitter
        self.digest = [self.stream.identity["data"], self.stream.identity["encoding"]]

    def stream_state(self) -> dict[str, Any]:
        return self.stream.state_dict()

    def resume(self, stream_state: dict[str, Any], ranks: Ranks) -> None:
        if stream_state["world_size"] != ranks.size:
            raise UserError(
                f"This stream was read by {stream_state['world_size']} ranks, and only as many can go on with it. "
                "Start it so, or fork it with --from-checkpoint and another --seed."
            )
        self.stream.load_state_dict(stream_state, ranks.all_gather_object)

    def steps(self, numbers: range, layout: BatchLayout, device: torch.device, ranks: Ranks) -> Generator[StepBatches]:
        """A thread reads ahead, pass after pass, and the thread that trains agrees on each step with the others."""
        self.stream.layout = layout
        self.stream.device = device
        left = len(numbers)
        while left:
            batches = prefetch(self.stream.worker_batches(), 2)
            for step in self.stream.steps_of(batches, ranks.all_gather_object, ranks.context_team.all_gather_object):
                yield step, iter(step)
                left -= 1
                if not left:
                    return

    def account(self) -> dict[str, Any]:
        return {"data": self.stream.ledger.to_json(), "dropped": self.stream.dropped}


def _check_streamable(request: DataRequest) -> None:
    needing_a_store = {
        "--sources": request.sources,
        "--eval-fraction": request.held_out.fraction,
        "--skip-steps": request.skip_steps,
        "--step-examples": request.plan.step_examples,
    }
    for flag, value in needing_a_store.items():
        if value:
            raise UserError(f"{flag} needs a store, and --stream makes none. Leave one of them out.")


def _sequences_at_once(splitter: Splitter, ledger: Ledger) -> int:
    """Return how many sequences of the longest length one example may put into a micro-batch."""
    if splitter.makes_groups:
        return math.ceil(ledger.sequences / ledger.records_kept)
    return 2 if ledger.pairs else 1


def _naming_source(source: SourceOptions | None) -> AbstractContextManager[None]:
    return naming(f"Source {source.name}") if source else nullcontext()


def _open_source(request: DataRequest, source: SourceOptions | None, stores: Stores) -> HoldOut:
    """Return the store of one source, or of the run's only data, with what it holds out."""
    options: DataOptions = source or request.data
    fraction = request.held_out.fraction
    if source and source.eval_fraction is not None:
        fraction = source.eval_fraction
    with _naming_source(source):
        for name in stores.spec.tokenizer_options(stores.tokenizer):
            if getattr(options, name) != getattr(request.data, name):
                raise UserError(
                    f"{name} is saved with the model, so is one for all sources. Set it under `data`, or write tags "
                    "into the text."
                )
        role = f"training/{source.name}" if source else "training"
        if fraction and _holds_out_records(stores, role, options):
            options = replace(options, hold_out=fraction)
        return HoldOut(stores.open(role, options, request.limit), fraction)


def _holds_out_records(stores: Stores, role: str, options: DataOptions) -> bool:
    """Return whether copies of a record may become different examples, so that the hold-out is drawn before they do."""
    has_templates = len(options.templates or ()) > 1
    if has_templates and role in stores.pinned:  # A run keeps the split that it began with.
        has_templates = "hold_out" in stores.pinned[role]["key"]["options"]
    return has_templates or bool(options.demonstrations)


def _part_digest(part: Part, hold_out: HoldOut) -> list[Any]:
    store = hold_out.store
    digest = [store.manifest.digest, part.share, part.repeats, part.data.selection.tally.examples]
    if hold_out.share and store.ledger.repeats:  # Copies are held out together, so they decide the split too.
        digest.append(store.ledger.repeats)
    return digest
