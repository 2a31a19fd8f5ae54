"""The data path for a training loop of the user's own."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from padless.batching.assignment import BatchLayout
from padless.batching.placement import all_gather_object, is_process_group, place_among_ranks
from padless.batching.sharing import Sharing
from padless.batching.states import check_format, check_identity, check_keys
from padless.batching.step import Step, read_step
from padless.config import defaults
from padless.config.options import MaskingOptions, PlanOptions, check_weight
from padless.config.parsing import from_keywords
from padless.config.tree import Section
from padless.data.store.store import Store
from padless.errors import UserError, naming
from padless.files.folders import open_folder
from padless.files.paths import cache_folder
from padless.planning.account import Account, select
from padless.planning.data_spec import DataSpec
from padless.planning.hold_out import HoldOut, Untrained
from padless.planning.mixture import Mixture, MixturePlan, Part
from padless.planning.notes import Notes
from padless.planning.plan import Plan, RowPlan, Unit
from padless.planning.splitter import Splitter
from padless.tasks.registry import check_data_flags, find_data_spec

STATE_FORMAT = 2
ROWS_IN_A_STEP = 16  # By default.

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class _Masking(Section):
    masking: MaskingOptions = field(default_factory=MaskingOptions)


@dataclass(frozen=True)
class Source:
    """A store in a mixture. It takes a `share` of each step, or is read `repeats` times an epoch: by default once."""

    store: PathLike
    name: str | None = None  # By default, its folder's.
    label: str | None = None  # By default, its name.
    share: float | None = None
    repeats: float | None = None


class Loader:
    """Each iteration yields what is left of the current epoch: steps, each an iterable of this rank's micro-batches.

    The options are those of `padless train`, with `masking` for its flags such as `whole_word`. `rank` and
    `world_size` default to `torchrun`'s. `steps` is the length of an iteration, which a mixture of shares alone needs.
    With `layout="rows"`, tensors are [`micro_tokens // max_length`, `max_length`], and a short last step is filled or,
    with `drop_last`, dropped. With `share_prefixes`, a prefix that several sequences have is computed once. Its
    micro-batches are then for `wrap` and `attach`, and all ranks must take the same steps.
    """

    def __init__(
        self,
        store: PathLike | Sequence[Source],
        *,
        max_length: int | None = None,
        step_tokens: int | None = None,
        step_examples: int | None = None,
        micro_tokens: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = True,
        layout: Literal["flat", "rows"] = "flat",
        drop_last: bool = False,
        shares_of: Unit = "tokens",
        steps: int | None = None,
        device: torch.device | str = "cpu",
        group_by_prefix: bool = False,
        share_prefixes: bool = False,
        **masking: Any,
    ) -> None:
        self.rank, self.world_size = place_among_ranks(rank, world_size)
        is_known = layout in ("flat", "rows") and shares_of in ("tokens", "examples")
        if not is_known or (micro_tokens is not None and micro_tokens < 1) or seed < 0:
            raise UserError('Give layout "flat" or "rows", shares_of "tokens" or "examples", and no negative number.')
        self._sources = _open_sources(store)
        self._spec = spec_with_masking(self.stores[0].manifest.task, masking)
        self._given = PlanOptions(
            max_length=max_length,
            step_tokens=step_tokens,
            step_examples=step_examples,
            steps=steps,
            shuffle=shuffle,
            shares_of=shares_of,
            group_by_prefix=group_by_prefix,
        )
        check_data_flags(self._given, self._spec)
        if share_prefixes and layout == "rows":
            raise UserError('share_prefixes is not for layout="rows", which has whole sequences. Give layout="flat".')
        self._sharing = sharing_for(self._spec, share_prefixes)
        self._micro_tokens = micro_tokens
        self._seed = seed
        self._shuffle_seed = seed if shuffle else None
        self._layout_name = layout
        self._drop_last = drop_last
        self._device = torch.device(device)
        self._steps_done = 0
        self._set_up(self._spec.max_length_for(self.stores, max_length, None))

    def _set_up(self, max_length: int) -> None:
        """Make all that depends on `max_length`, which a loaded state may change."""
        given = self._given
        mixture = self._make_mixture(max_length)
        plan = self._make_plan(mixture, max_length)
        if plan.epoch_steps == 0:
            raise UserError("The data does not fill one step, so drop_last would drop it all. Lower step_tokens.")
        length = given.steps or plan.epoch_steps
        assert length  # A mixture without epochs is refused unless `steps` is given.
        self._mixture = mixture
        self._plan = plan
        self._length = length

        micro_tokens = self._micro_tokens or max_length
        rows = (micro_tokens // max_length, max_length) if self._layout_name == "rows" else None
        self._layout = BatchLayout(
            micro_tokens,
            attention_par=defaults.ATTENTION_PAR,
            in_order=not given.shuffle,
            rows=rows,
            sharing=self._sharing,
            longest=mixture.longest,
        )
        self._identity: dict[str, Any] = {
            "data": [store.manifest.digest for store in self.stores],
            "weights": [[part.share, part.repeats, given.shares_of] for part in mixture.parts],
            "max_length": max_length,
            "step_tokens": plan.step_tokens,
            "seed": self._shuffle_seed,
            "layout": [self._layout_name, self._drop_last],
            "group_by_prefix": given.group_by_prefix,
        }
        if given.step_examples:
            self._identity["step_examples"] = given.step_examples
        self._identity |= mixture.splitter.state_identity()
        if self.rank == 0:
            for account in self.ledger.values():
                Notes().tell(account, is_whole=True)
            Notes().tell_of_cut_groups(plan.count_groups().cut)

    def _make_mixture(self, max_length: int) -> Mixture:
        untrained = Untrained.of([HoldOut(store) for store in self.stores])
        parts = []
        for source, store in self._sources:
            _check_task(source, store, self._spec)
            splitter = self._spec.store_splitter(store, max_length, self._seed)
            parts.append(_part(source, store, splitter, untrained))
        return Mixture(parts)

    def _make_plan(self, mixture: Mixture, max_length: int) -> Plan | MixturePlan:
        given = self._given
        is_rows = self._layout_name == "rows"
        if is_rows and (given.step_examples or not mixture.splitter.fits_rows):
            raise UserError('layout="rows" is not for step_examples, next_sentence or translation. Give layout="flat".')
        if is_rows and given.group_by_prefix:
            raise UserError('group_by_prefix would do nothing: rows are packed by length alone. Give layout="flat".')
        options = replace(given, max_length=max_length)
        if is_rows and not given.step_tokens:
            options = replace(options, step_tokens=ROWS_IN_A_STEP * max_length)
        options = mixture.with_defaults(options, self._spec.plan_defaults([store.ledger for store in self.stores]))
        if is_rows and min(self._micro_tokens or max_length, given.step_tokens or max_length) < max_length:
            raise UserError(
                f"A row holds max_length, {max_length} tokens. Give no less for micro_tokens and step_tokens."
            )
        if is_rows and not mixture.labels:
            step_rows = max(1, (options.step_tokens or 0) // max_length)
            selection = mixture.parts[0].data.selection
            return RowPlan(selection, max_length, step_rows, self._shuffle_seed, drop_last=self._drop_last)
        if self._drop_last:
            raise UserError('drop_last is for layout="rows" on one store: no other layout has a short last step.')
        return mixture.plan(options, self._seed)

    def __len__(self) -> int:
        """Return the steps of an epoch, the same on every rank."""
        return self._length

    def __iter__(self) -> Iterator[Step]:
        for number in range(self._steps_done, (self.epoch + 1) * len(self)):
            self._steps_done = number + 1
            yield self.step(number)

    def step(self, number: int) -> Step:
        """Return any step, numbered from 0 through all epochs. The loader's place does not move."""
        # Without a process group to ask, a rank finds the common prefixes by reading the whole step.
        asks_others = self._sharing and is_process_group(self.rank, self.world_size)
        all_gather = all_gather_object if asks_others else None
        sequences = self._plan.step(number)
        return read_step(self._mixture, sequences, self._layout, self._device, self.rank, self.world_size, all_gather)

    @property
    def stores(self) -> list[Store]:
        """The store of each source, in order."""
        return [store for _, store in self._sources]

    @property
    def epoch(self) -> int:
        """The epoch of the next step."""
        return self._steps_done // len(self)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. In the current one nothing moves, so a resumed loop may call it too."""
        if epoch != self.epoch:
            self._steps_done = epoch * len(self)

    @property
    def ledger(self) -> dict[str, Account]:
        """For each source, what `max_length` splits, cuts and drops."""
        return {part.name: part.data.account for part in self._mixture.parts}

    def dropped(self, epoch: int | None = None) -> dict[str, int]:
        """Return the sequences (`pieces`) and `tokens` that `drop_last` leaves out of an epoch, or of this one."""
        if not isinstance(self._plan, RowPlan):
            return {"pieces": 0, "tokens": 0}
        sequences = self._plan.dropped(self.epoch if epoch is None else epoch)
        return {"pieces": len(sequences), "tokens": int(sequences.sizes.sum())}

    def state_dict(self) -> dict[str, Any]:
        """Return plain JSON, the same on every rank. A step once yielded counts as done."""
        return {"format": STATE_FORMAT, "step": self._steps_done, **self._identity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state of any world size and `micro_tokens`. A `max_length` left unsaid is the state's."""
        check_format(state, STATE_FORMAT)
        if state["format"] == 1:
            state = {**state, "group_by_prefix": False}
        check_keys(state, self.state_dict())
        check_identity(state, {"data": self._identity["data"]})
        if self._given.max_length is None and state["max_length"] != self._identity["max_length"]:
            self._set_up(state["max_length"])
        check_identity(state, self._identity)
        self._steps_done = state["step"]


def _open_sources(given: PathLike | Sequence[Source]) -> list[tuple[Source | None, Store]]:
    """Return each source, with its name filled in, and its store. A bare store has no source."""
    if isinstance(given, str | os.PathLike):
        return [(None, _open_store(given))]
    if not given or not all(isinstance(source, Source) for source in given):
        raise UserError("Give Loader a store, as `padless.prepare` makes it, or a list of `padless.Source`.")
    by_name: dict[str, tuple[Source | None, Store]] = {}
    for source in given:
        name = source.name or os.path.basename(os.fspath(source.store).rstrip("/"))  # noqa: PTH119
        with naming(f"Source {name}"):
            check_weight(source.share, source.repeats)
            if name in by_name:
                raise UserError("is the name of two sources. Give each its own.")
            by_name[name] = (replace(source, name=name), _open_store(source.store))
    return list(by_name.values())


def _open_store(path: PathLike) -> Store:
    if isinstance(path, Store):
        return path
    return Store(open_folder(os.fspath(path), cache_folder(None)).fetch())


def spec_with_masking(task: str, keywords: Mapping[str, Any]) -> DataSpec:
    """Return the data spec of a built-in task, set up by keywords such as `whole_word`."""
    config = from_keywords(_Masking, keywords)
    spec = find_data_spec(task)
    check_data_flags(config, spec)
    return spec.configured(config)


def sharing_for(spec: DataSpec, share_prefixes: bool) -> Sharing | None:
    if share_prefixes and not spec.is_causal:
        raise UserError(f"share_prefixes is for causal data, and this is for the task {spec.name}. Leave it out.")
    return Sharing() if share_prefixes else None


def _check_task(source: Source | None, store: Store, spec: DataSpec) -> None:
    if source and store.manifest.task != spec.name:
        raise UserError(f"Source {source.name}: has another task than the first. Prepare both alike.")


def _part(source: Source | None, store: Store, splitter: Splitter, untrained: Untrained) -> Part:
    if source is None:
        return Part(select(store, splitter), store.folder.name)
    name = source.name or ""
    with naming(f"Source {name}"):
        data = select(store, splitter, untrained=untrained)
    return Part(data, name, source.label or name, source.share, source.repeats)
