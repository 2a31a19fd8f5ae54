"""A run's data: stores, mixed and planned, or a stream. The two kinds answer the same calls."""

import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from padless.batching.assignment import BatchLayout, assign_to_ranks, imbalance
from padless.batching.listings import as_begun
from padless.batching.prefetcher import Prefetcher
from padless.batching.states import EncodedOtherwise
from padless.batching.step import Step
from padless.batching.stream import BUFFER_MB, Stream, StreamFeed
from padless.config import defaults
from padless.config.commands import TrainConfig
from padless.config.options import DataOptions, MaskingOptions, PlanOptions, SourceOptions
from padless.config.tree import as_keywords
from padless.data.encoding.encoder import PLAIN_CHATS
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.opening import alike
from padless.data.preparing.prepare import demonstrated_within
from padless.data.store.copies import store_folder
from padless.data.store.manifest import Ledger
from padless.data.store.store import Store
from padless.distributed.ranks import Ranks
from padless.errors import UserError, naming, warn
from padless.files.paths import cache_folder
from padless.planning.account import Data, check_pairs, max_length_for, overlap, select
from padless.planning.hold_out import HoldOut, Untrained
from padless.planning.mixture import Mixture, MixturePlan, Part, epochs_by_label
from padless.planning.plan import Plan
from padless.tasks.translation.sides import writes_languages
from padless.training.checkpoints import name_of
from padless.training.evaluator import HELD_OUT
from padless.training.state import TrainerState
from padless.training.stores import Stores

TOLERATED_IMBALANCE = 1.1


@dataclass(frozen=True)
class _Opened:
    """A store of training data, with its source if it is one of a mixture."""

    source: SourceOptions | None
    hold_out: HoldOut

    @property
    def store(self) -> Store:
        return self.hold_out.store

    @property
    def identity(self) -> list[Any]:
        """What decides its split, beside its digest and its number of examples."""
        return [self.store.ledger.repeats] if self.hold_out.share and self.store.ledger.repeats else []


class Stored:
    def __init__(self, config: TrainConfig, stores: Stores, positions: int | None) -> None:
        opened = [_open_source(config, source, stores, positions) for source in config.sources or [None]]
        self.eval_options = config.data if config.sources else alike(opened[0].store, config.data)
        sets, self.files = _open_sets(config, stores, self.eval_options, positions)
        every_store = [*(one.store for one in opened), *sets.values()]
        self.max_length = max_length_for(every_store, config.plan.max_length, positions)
        self.held_out: dict[str, Data] = {}
        untrained = Untrained.of([one.hold_out for one in opened])
        parts = [self._part(config, one, untrained) for one in opened]
        _add_sets(self.held_out, sets, self.max_length, config.masking)
        self.mixture, unit = Mixture(parts), config.plan.shares_of
        self.ledgers, self.longest = [part.data.store.ledger for part in parts], self.mixture.longest
        self.stop_ids = list(dict.fromkeys(stop for part in parts for stop in part.data.store.manifest.stop_ids))
        self.digest = [
            [one.store.manifest.digest, part.share, part.repeats, part.data.selection.tally.examples, *one.identity]
            for one, part in zip(opened, parts, strict=True)
        ]
        self.options = _planned(config, self.max_length, self.ledgers, self.mixture.tokens(unit), self.mixture.largest)
        self.plan: Plan | MixturePlan = self.mixture.plan(self.options, config.seed)
        self.epoch_steps, self.step_tokens = self.plan.epoch_steps, self.plan.step_tokens

    def _part(self, config: TrainConfig, opened: _Opened, untrained: Untrained) -> Part:
        source, share = opened.source, opened.hold_out.share
        selected = partial(select, opened.store, self.max_length, config.masking, hold_out=share)
        with _naming_source(source):
            if share:
                self.held_out[source.name if source else HELD_OUT] = selected(held=True)
            data = selected(seed=config.seed, untrained=untrained)
        if source is None:
            return Part(data)
        return Part(data, source.name, source.label or source.name, source.share, source.repeats)

    def feed(
        self,
        numbers: range,
        _: TrainerState,
        layout: BatchLayout,
        device: torch.device,
        ranks: Ranks,
        watch: Callable[[], None],
    ) -> Prefetcher:
        """Of the plan's steps with these numbers."""

        def step(number: int) -> Step:
            epochs = epochs_by_label(self.mixture, self.plan, number + 1) if self.mixture.labels else ()
            place = (layout, device, ranks.rank, ranks.size)
            return Step(
                self.mixture, self.mixture.objective, self.plan.step(number), *place, epochs, ranks.all_gather_object
            )

        first = step(numbers.start)
        if (slowest := imbalance(assign_to_ranks(first.sequences, layout, ranks.size), layout)) > TOLERATED_IMBALANCE:
            warn(
                f"a step of {first.tokens:,} tokens in {len(first.sequences):,} sequences is too small for {ranks.size} "
                f"ranks, which will idle {1 - 1 / slowest:.0%} of the time. Raise --step-tokens or lower --max-length."
            )
        return Prefetcher(map(step, numbers), watch)

    def also_trained(self, held_out: Data) -> int | None:
        return overlap(held_out, [part.data for part in self.mixture.parts])

    def account(self) -> dict[str, Any]:
        accounts = {part.name: part.data.account.to_json() for part in self.mixture.parts}
        return {"sources": accounts} if self.mixture.labels else {"data": accounts[""]}


class Streamed:
    def __init__(self, config: TrainConfig, stores: Stores, positions: int | None) -> None:
        for flag, given in (
            ("--sources", config.sources),
            ("--eval-fraction", config.eval.fraction),
            ("--skip-steps", config.skip_steps),
            ("--step-examples", config.plan.step_examples),
        ):
            if given:
                raise UserError(f"{flag} needs a store, and --stream makes none. Leave one of them out.")
        use = stores.training
        if stores.fingerprint and stores.keeps_files:
            use = as_begun(config.data, use, stores.fingerprint)
        settings = {name: value for name, value in as_keywords(config.data).items() if name != "chat_template"}
        settings |= as_keywords(config.masking)
        settings |= {"max_length": config.plan.max_length, "positions": positions, "use": use}
        made = partial(Stream, settings.pop("data"), tokenizer=stores.tokenizer, **settings)
        first = made()
        sample, self.stop_ids = first.sample()
        if config.masking.next_sentence and sample.tally.examples == 1:
            check_pairs(first.sample(int((config.plan.buffer_mb or BUFFER_MB) * 2**20))[0].tally, config.data.paths[0])
        if not sample.tally.targets:
            raise UserError(
                f"{config.data.paths[0]}: has no target to train on. `padless prepare` says what becomes of it."
            )
        self.ledgers, self.eval_options = [sample.ledger], config.data
        self.held_out: dict[str, Data] = {}
        sets, self.files = _open_sets(config, stores, self.eval_options, positions)
        if sets:
            limit = max_length_for([*sets.values()], config.plan.max_length, positions)
            _add_sets(self.held_out, sets, limit, config.masking)
        usual, self.max_length = first.identity["max_length"], first.identity["max_chat_length"]
        self.longest = usual * (2 if sample.ledger.pairs else 1)
        # Where chats may be longer than documents, no one number would make this run again.
        self.options = _planned(config, usual if usual == self.max_length else None, self.ledgers, None, usual)
        self.epoch_steps, self.step_tokens = None, self.options.step_tokens or 0
        self.stream = made(
            step_tokens=self.step_tokens,
            seed=config.seed,
            shuffle=config.plan.shuffle,
            buffer_mb=config.plan.buffer_mb or BUFFER_MB,
            use=replace(use, is_quiet=True),
        )
        self._out, self._parent = config.out, config.from_checkpoint
        self.digest = [self.stream.identity["data"], self.stream.identity["encoding"]]

    def feed(
        self,
        numbers: range,
        progress: TrainerState,
        layout: BatchLayout,
        device: torch.device,
        ranks: Ranks,
        watch: Callable[[], None],
    ) -> Prefetcher:
        if progress.stream and progress.stream["world_size"] != ranks.size:
            raise UserError(
                f"This stream was read by {progress.stream['world_size']} ranks, and only as many can go on with it. "
                "Start it so, or fork it with --from-checkpoint and another --seed."
            )
        if progress.stream:
            try:
                self.stream.load_state_dict(progress.stream, ranks.all_gather_object)
            except EncodedOtherwise as error:
                checkpoint = shlex.quote(self._parent or f"{self._out}/{name_of(progress.step)}")
                raise UserError(
                    f"{self._out}: {error.cause} Finish the run with that padless, or fork it, which reads the data "
                    f"from its start: give another --out, another --seed and --from-checkpoint {checkpoint}"
                ) from None
        self.stream.layout, self.stream.device = layout, device
        return StreamFeed(self.stream, len(numbers), ranks.all_gather_object, watch)

    def also_trained(self, held_out: Data) -> int | None:
        return None

    def account(self) -> dict[str, Any]:
        return {"data": self.stream.ledger.to_json(), "dropped": self.stream.dropped}


def supply(config: TrainConfig, stores: Stores, positions: int | None) -> Stored | Streamed:
    """The run's training and held-out data. `positions` is the most tokens that its model takes, if that is known."""
    defaults.max_length(config.plan.max_length, positions)  # Refuses a limit above them before any data is read.
    return (Streamed if config.plan.stream else Stored)(config, stores, positions)


def _naming_source(source: SourceOptions | None) -> AbstractContextManager[None]:
    return naming(f"Source {source.name}") if source else nullcontext()


def _naming_set(name: str) -> AbstractContextManager[None]:
    return naming(f"--eval-data {name}") if name != HELD_OUT else nullcontext()


def _open(stores: Stores, role: str, options: DataOptions, positions: int | None) -> Store:
    """Its demonstrations, if it has any, are fitted to the run's limit or to the one that the run began with."""
    limit = stores.config.plan.max_length or positions
    if role in stores.pinned:
        limit = stores.pinned[role]["key"]["options"].get("demonstrations_within")
    return stores.open(role, demonstrated_within(options, limit, cache_folder(stores.config.machine.cache_dir)))


def _holds_out_records(stores: Stores, role: str, options: DataOptions) -> bool:
    """Whether copies of a record may become different examples, so that the hold-out must be drawn before they do."""
    has_templates = len(options.templates or ()) > 1
    if has_templates and role in stores.pinned:  # A run keeps the split that it began with.
        has_templates = "hold_out" in stores.pinned[role]["key"]["options"]
    return has_templates or bool(options.demonstrations)


def _open_source(config: TrainConfig, source: SourceOptions | None, stores: Stores, positions: int | None) -> _Opened:
    options: DataOptions = source or config.data
    framing = ["add_tokens", "source_prefix"]
    if writes_languages(stores.tokenizer.hf_tokenizer):
        framing += ["source_lang", "target_lang"]
    fraction = config.eval.fraction if source is None or source.eval_fraction is None else source.eval_fraction
    with _naming_source(source):
        for name in framing:
            if getattr(options, name) != getattr(config.data, name):
                raise UserError(
                    f"{name} is saved with the model, so is one for all sources. Set it under `data`, or write tags "
                    "into the text."
                )
        role = f"training/{source.name}" if source else "training"
        if fraction and _holds_out_records(stores, role, options):
            options = replace(options, hold_out=fraction)
        store = _open(stores, role, options, positions)
        return _Opened(source, HoldOut(store, fraction))


def _open_sets(
    config: TrainConfig, stores: Stores, usual: DataOptions, positions: int | None
) -> tuple[dict[str, Store], dict[str, DataOptions]]:
    """The stores of --eval-data by their names, and the options of those that are read from files."""
    sources: dict[str, DataOptions] = {source.name: source for source in config.sources or ()}
    sets, from_files = {}, {}
    for name, files in config.eval.sets(HELD_OUT).items():
        named: dict[str, Any] = {**files, "max_tokens": None, "hold_out": 0, "max_ratio": None}
        options = replace(sources.get(name, usual), **named)
        if name not in (*sources, HELD_OUT):  # Another kind of data, which the training data's templates do not fit.
            options = replace(options, templates=None, transform=None, demonstrations=None)
        with _naming_set(name):
            sets[name] = _open(stores, f"held-out/{name}", options, positions)
        if not store_folder(options.paths[0], cache_folder(config.machine.cache_dir)):
            from_files[name] = options
    return sets, from_files


def _add_sets(held_out: dict[str, Data], sets: dict[str, Store], max_length: int, masking: MaskingOptions) -> None:
    for name, store in sets.items():
        with _naming_set(name):
            if name in held_out:
                raise UserError("Some of the training data is held out under this name. Give --eval-data NAME=PATH.")
            held_out[name] = select(store, max_length, masking)


def held_out_accounts(found: Stored | Streamed, overlaps: dict[str, int | None]) -> dict[str, Any]:
    return {
        name: data.account.to_json() | {"also_in_training": overlaps[name]} for name, data in found.held_out.items()
    }


def used_tokenizer(found: Stored | Streamed, tokenizer: Tokenizer) -> Tokenizer:
    """With the plain format as its chat template, if chats were written in that."""
    if any(PLAIN_CHATS in ledger.notes for ledger in found.ledgers):
        return tokenizer.with_template(None, found.eval_options.document_end)
    return tokenizer


def _planned(
    config: TrainConfig, max_length: int | None, ledgers: list[Ledger], tokens: int | None, longest: int
) -> PlanOptions:
    chats = sum(ledger.chats - ledger.documents for ledger in ledgers) > 0
    given = replace(config.plan, max_length=max_length)
    if config.sources and tokens and not (given.epochs or given.steps or given.tokens):
        given = replace(given, epochs=1)  # The sources' repeats say how often each is read.
    return defaults.plan(given, defaults.job(config.task, chats), tokens=tokens, longest=longest)
