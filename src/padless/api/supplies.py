"""A run's data: stores, mixed and planned, or a stream. The two kinds answer the same calls."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from itertools import permutations
from typing import Any

import torch

from padless.api.scoring import HELD_OUT
from padless.api.stores import Stores
from padless.config import defaults
from padless.config.commands import TrainConfig
from padless.config.options import DataOptions, PlanOptions, SourceOptions
from padless.config.tree import as_keywords
from padless.encoding.encoder import PLAIN_CHATS
from padless.encoding.sides import writes_languages
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError, naming, warn
from padless.files.paths import cache_folder
from padless.loading.feed import Feed
from padless.loading.steps import Step
from padless.loading.stream import BUFFER_MB, Stream, StreamFeed
from padless.planning.account import Data, check_pairs, overlap, select
from padless.planning.micro import Layout, deal, imbalance
from padless.planning.mixture import Mixture, MixturePlan, Part, epochs_by_label
from padless.planning.plan import Plan
from padless.preparing.opening import alike
from padless.store.copies import store_folder
from padless.store.manifest import Ledger
from padless.training.loop import Progress
from padless.training.ranks import Ranks

TOLERATED_IMBALANCE = 1.1


class Stored:
    def __init__(self, config: TrainConfig, stores: Stores, max_length: int) -> None:
        self.held_out: dict[str, Data] = {}
        self.files: dict[str, DataOptions] = {}  # Of the held-out sets that are read from files.
        parts = []
        for source in config.sources or [None]:
            with naming(f"Source {source.name}") if source else nullcontext():
                parts.append(self._part(config, source, stores, max_length))
        self.mixture, unit = Mixture(parts), config.plan.shares_of
        for one, other in permutations(parts, 2):
            if one.name in self.held_out and {*one.data.store.manifest.files} & {*other.data.store.manifest.files}:
                warn(f"{other.name} reads a file of {one.name}, and may train what that holds out. Use --eval-data.")
        self.ledgers, self.longest = [part.data.store.ledger for part in parts], self.mixture.longest
        self.stop_ids = list(dict.fromkeys(stop for part in parts for stop in part.data.store.manifest.stop_ids))
        self.eval_options = config.data if config.sources else alike(parts[0].data.store, config.data)
        self.digest = [
            [part.data.store.manifest.digest, part.share, part.repeats, part.data.selection.tally.examples]
            for part in parts
        ]
        self.options = _planned(config, max_length, self.ledgers, self.mixture.tokens(unit), self.mixture.largest)
        self.plan: Plan | MixturePlan = self.mixture.plan(self.options, config.seed)
        self.epoch_steps, self.step_tokens = self.plan.epoch_steps, self.plan.step_tokens

    def _part(self, config: TrainConfig, source: SourceOptions | None, stores: Stores, max_length: int) -> Part:
        options: DataOptions = source or config.data
        framing = (
            "add_tokens",
            "source_prefix",
            *("source_lang", "target_lang") * writes_languages(stores.tokenizer.stock),
        )
        if name := next((name for name in framing if getattr(options, name) != getattr(config.data, name)), None):
            raise UserError(
                f"{name} is saved with the model, so is one for all sources. Set it under `data`, or write tags into "
                "the text."
            )
        fraction = config.eval.fraction if source is None or source.eval_fraction is None else source.eval_fraction
        if options.demonstrations and fraction:
            options = replace(options, hold_out=fraction)
        store = stores.open(f"training/{source.name}" if source else "training", options)
        if fraction or store.hold_out:
            self.held_out[source.name if source else HELD_OUT] = select(
                store, max_length, config.masking, hold_out=fraction, held=True
            )
        data = select(store, max_length, config.masking, config.seed, hold_out=fraction)
        return (
            Part(data, source.name, source.label or source.name, source.share, source.repeats) if source else Part(data)
        )

    def feed(
        self, numbers: range, _: Progress, layout: Layout, device: torch.device, ranks: Ranks, watch: Callable[[], None]
    ) -> Feed:
        """Of the plan's steps with these numbers."""

        def step(number: int) -> Step:
            epochs = epochs_by_label(self.mixture, self.plan, number + 1) if self.mixture.labels else ()
            place = (layout, device, ranks.rank, ranks.size)
            return Step(self.mixture, self.mixture.objective, self.plan.step(number), *place, epochs, ranks.gather)

        first = step(numbers.start)
        if (slowest := imbalance(deal(first.pieces, layout, ranks.size), layout)) > TOLERATED_IMBALANCE:
            warn(
                f"a step of {first.tokens:,} tokens in {len(first.pieces):,} pieces is too small for {ranks.size} "
                f"ranks, which will idle {1 - 1 / slowest:.0%} of the time. Raise --step-tokens or lower --max-length."
            )
        return Feed(map(step, numbers), watch)

    def also_trained(self, held_out: Data) -> int | None:
        return overlap(held_out, [part.data for part in self.mixture.parts])

    def account(self) -> dict[str, Any]:
        accounts = {part.name: asdict(part.data.account) for part in self.mixture.parts}
        return {"sources": accounts} if self.mixture.labels else {"data": accounts[""]}


class Streamed:
    def __init__(self, config: TrainConfig, stores: Stores, max_length: int) -> None:
        for flag, given in (
            ("--sources", config.sources),
            ("--eval-fraction", config.eval.fraction),
            ("--skip-steps", config.skip_steps),
            ("--step-examples", config.plan.step_examples),
        ):
            if given:
                raise UserError(f"{flag} needs a store, and --stream makes none. Leave one of them out.")
        settings = {name: value for name, value in as_keywords(config.data).items() if name != "chat_template"}
        settings |= as_keywords(config.masking) | {"use": stores.training}
        made = partial(Stream, settings.pop("data"), tokenizer=stores.tokenizer, max_length=max_length, **settings)
        sample, self.stop_ids = made().sample()
        if config.masking.next_sentence and sample.tally.examples == 1:
            check_pairs(made().sample(int((config.plan.buffer_mb or BUFFER_MB) * 2**20))[0].tally, config.data.paths[0])
        if not sample.tally.targets:
            raise UserError(
                f"{config.data.paths[0]}: has no target to train on. `padless prepare` says what becomes of it."
            )
        self.held_out: dict[str, Data] = {}
        self.files: dict[str, DataOptions] = {}
        self.ledgers, self.eval_options = [sample.ledger], config.data
        self.longest = max_length * (2 if sample.ledger.pairs else 1)
        self.options = _planned(config, max_length, self.ledgers, None, max_length)
        self.epoch_steps, self.step_tokens = None, self.options.step_tokens or 0
        self.stream = made(
            step_tokens=self.step_tokens,
            seed=config.seed,
            shuffle=config.plan.shuffle,
            buffer_mb=config.plan.buffer_mb or BUFFER_MB,
        )
        self.digest = [self.stream.identity["data"], self.stream.identity["encoding"]]

    def feed(
        self,
        numbers: range,
        progress: Progress,
        layout: Layout,
        device: torch.device,
        ranks: Ranks,
        watch: Callable[[], None],
    ) -> Feed:
        if progress.stream and progress.stream["world_size"] != ranks.size:
            raise UserError(
                f"This stream was read by {progress.stream['world_size']} ranks, and only as many can go on with it. "
                "Start it so, or fork it with --from-checkpoint and another --seed."
            )
        if progress.stream:
            self.stream.load_state_dict(progress.stream)
        self.stream.layout, self.stream.device = layout, device
        return StreamFeed(self.stream, len(numbers), ranks.gather, watch)

    def also_trained(self, held_out: Data) -> int | None:
        return None

    def account(self) -> dict[str, Any]:
        return {"data": asdict(self.stream.ledger), "dropped": self.stream.dropped}


def supply(config: TrainConfig, stores: Stores, max_length: int) -> Stored | Streamed:
    """With the sets of --eval-data added to what it holds out."""
    found = (Streamed if config.plan.stream else Stored)(config, stores, max_length)
    sources: dict[str, DataOptions] = {source.name: source for source in config.sources or ()}
    for name, files in config.eval.sets(HELD_OUT).items():
        named: dict[str, Any] = {**files, "max_tokens": None, "hold_out": 0, "max_ratio": None}
        options = replace(sources.get(name, found.eval_options), **named)
        if name not in (*sources, HELD_OUT):  # Another kind of data, which the training data's templates do not fit.
            options = replace(options, templates=None, transform=None, demonstrations=None)
        with naming(f"--eval-data {name}") if name != HELD_OUT else nullcontext():
            if name in found.held_out:
                raise UserError("Some of the training data is held out under this name. Give --eval-data NAME=PATH.")
            found.held_out[name] = select(stores.open(f"held-out/{name}", options), max_length, config.masking)
        if not store_folder(options.paths[0], cache_folder(config.machine.cache_dir)):
            found.files[name] = options
    return found


def held_out_accounts(found: Stored | Streamed, overlaps: dict[str, int | None]) -> dict[str, Any]:
    return {name: asdict(data.account) | {"also_in_training": overlaps[name]} for name, data in found.held_out.items()}


def used_tokenizer(found: Stored | Streamed, tokenizer: Tokenizer) -> Tokenizer:
    """With the plain format as its chat template, if chats were written in that."""
    if any(PLAIN_CHATS in ledger.notes for ledger in found.ledgers):
        return tokenizer.with_template(None, found.eval_options.document_end)
    return tokenizer


def _planned(
    config: TrainConfig, max_length: int, ledgers: list[Ledger], tokens: int | None, longest: int
) -> PlanOptions:
    chats = sum(ledger.chats - ledger.documents for ledger in ledgers) > 0
    given = replace(config.plan, max_length=max_length)
    if config.sources and tokens and not (given.epochs or given.steps or given.tokens):
        given = replace(given, epochs=1)  # The sources' repeats say how often each is read.
    return defaults.plan(given, defaults.job(config.task, chats), tokens=tokens, longest=longest)
