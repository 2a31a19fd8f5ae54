"""The labels that stores hold, and the one set of them that a run trains and scores."""

import json
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from padless.config.defaults import STEPS_ON_SMALL_DATA, PlanDefaults
from padless.data.encoding.example import Labels
from padless.data.encoding.fields import shown
from padless.data.encoding.framing import FramedRules
from padless.data.encoding.labels import is_number
from padless.data.encoding.pipeline import CONFIG
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.store.manifest import Ledger
from padless.data.store.store import Store
from padless.errors import UserError, suggestion, warn
from padless.planning.data_spec import DataSpec
from padless.planning.splitter import SplitSettings, Splitter

TRAINED_MAX_LENGTH = "trained_max_length"  # In a saved tokenizer's config.
NAMES_SHOWN = 20
EPOCHS = 3
LEAST_STEP_EXAMPLES = 8
MOST_STEP_EXAMPLES = 32


@dataclass(frozen=True)
class LabelSet:
    names: tuple[str, ...]  # In the order of the model's outputs.
    problem_type: str | None = None  # As in transformers' configs.
    counts: Mapping[str, int] = field(default_factory=dict, compare=False)  # In the training data.

    @cached_property
    def ids(self) -> dict[str, int]:
        """Each label's output. Where a model has no names but transformers' LABEL_0, LABEL_1..., a number is one."""
        ids = {name: number for number, name in enumerate(self.names)}
        if all(name == f"LABEL_{number}" for name, number in ids.items()):
            ids |= {str(number): number for number in ids.values()}
        return ids

    def listed(self) -> str:
        """Return the first names, each with its count, if that is known."""
        words = [shown(name) + (f" {self.counts.get(name, 0):,}" if self.counts else "") for name in self.names]
        more = len(words) - NAMES_SHOWN
        return ", ".join(words[:NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


@dataclass(frozen=True)
class Occurrence:
    """One value of a label field, or one list, wherever it stands in some stores."""

    labels: Labels
    count: int
    store: Store
    example: int  # The first that has it.

    @property
    def place(self) -> str:
        return self.store.place(self.example)


def occurrences(stores: Iterable[Store]) -> list[Occurrence]:
    """Return the distinct labels of each store, in the order in which they first stand there."""
    found = []
    for store in stores:
        counts: Counter[bytes] = Counter()
        firsts: dict[bytes, int] = {}
        for example, encoded in enumerate(store.encoded_labels()):
            counts[encoded] += 1
            firsts.setdefault(encoded, example)
        found += [Occurrence(json.loads(encoded), counts[encoded], store, firsts[encoded]) for encoded in counts]
    return found


@dataclass(frozen=True)
class LabelledData(DataSpec):
    """A store holds labels by name, so it depends on no other data. They are numbered when all stores are open."""

    noun: ClassVar[str] = "label"

    # Those of the model, until `for_stores` has found the run's.
    labels: LabelSet | None = field(default=None, kw_only=True)

    @abstractmethod
    def find_labels(self, found: Sequence[Occurrence], stores: Sequence[Store]) -> LabelSet:
        """Return the labels of this training data."""

    @abstractmethod
    def classes_in(self, occurrence: Occurrence, labels: LabelSet) -> Iterable[str]:
        """Return the classes that it names. Raise `UserError` if it has another form than these `labels` need."""

    @abstractmethod
    def labelled_splitter(self, settings: SplitSettings, labels: LabelSet) -> Splitter: ...

    def identity(self) -> dict[str, Any]:
        return super(LabelledData, replace(self, labels=None)).identity()

    def rules(self, tokenizer: Tokenizer, document_end: str | None = None) -> FramedRules:
        return FramedRules.of(tokenizer)

    def splitter(self, settings: SplitSettings) -> Splitter:
        if self.labels is None:
            raise UserError(
                f"--task {self.name} finds its labels in all the data before the first step, so it cannot stream. "
                "Leave out --stream or, in your own loop, give a store to padless.Loader."
            )
        return self.labelled_splitter(settings, self.labels)

    def for_stores(self, stores: Sequence[Store]) -> Self:
        return replace(self, labels=self.find_labels(occurrences(stores), stores))

    def store_splitter(self, store: Store, max_length: int, seed: int = 0) -> Splitter:
        """Refuse a store that has a label which the model will not."""
        if self.labels is None:
            return self.for_stores([store]).store_splitter(store, max_length, seed)
        for occurrence in occurrences([store]):
            for name in self.classes_in(occurrence, self.labels):
                if name not in self.labels.ids:
                    raise self._unseen(name, occurrence.place, self.labels)
        return super().store_splitter(store, max_length, seed)

    def _unseen(self, name: str, place: str, labels: LabelSet) -> UserError:
        owner = "training data" if labels.counts else "model"
        return UserError(
            f"{place}: the {self.noun} {shown(name)} is not among those of the {owner} "
            f"({replace(labels, counts={}).listed()}), so it could never be predicted. Correct it, or train on it too."
            + suggestion(name, labels.names)
        )

    def class_set(self, found: Sequence[Occurrence], stores: Sequence[Store], form: LabelSet) -> LabelSet:
        """Return `form` with the classes that were found: in the model's order, a data set's, or else sorted."""
        counts: Counter[str] = Counter()
        for occurrence in found:
            for name in self.classes_in(occurrence, form):
                counts[name] += occurrence.count
        if len(counts) < 2:
            only = f"only the {self.noun} {shown(next(iter(counts)))}" if counts else f"no {self.noun}"
            raise UserError(
                f"{found[0].place}: this record and all others have {only}, so there is nothing to tell apart. "
                "Add records with another, or name another field with --label-field."
            )
        own = self.labels
        if own and own.problem_type == form.problem_type and _are_named_by(counts, own):
            return replace(form, names=own.names, counts=counts)
        declared = sorted({tuple(names) for store in stores for names in store.manifest.class_names})
        names = dict.fromkeys(name for names in declared for name in names)
        names |= dict.fromkeys(sorted({*counts, *form.names}, key=_natural_order))
        _warn_of_twins(list(names), self.noun)
        return replace(form, names=tuple(names), counts=counts)

    def plan_defaults(self, ledgers: Sequence[Ledger]) -> PlanDefaults:
        """Small data gets smaller steps, so that a new head has enough of them."""
        fitted = EPOCHS * sum(ledger.records_kept for ledger in ledgers) // STEPS_ON_SMALL_DATA
        return PlanDefaults(epochs=EPOCHS, step_examples=min(MOST_STEP_EXAMPLES, max(LEAST_STEP_EXAMPLES, fitted)))

    def trained_max_length(self, tokenizer: Tokenizer) -> int | None:
        return json.loads(tokenizer.files.get(CONFIG, b"{}")).get(TRAINED_MAX_LENGTH)


def _are_named_by(names: Iterable[str], labels: LabelSet) -> bool:
    """Return whether the model's head has been trained for these. Numbers alone may mean anything else there."""
    if all(map(is_number, names)):
        return set(names) == set(labels.names)
    return set(names) <= set(labels.names)


def _natural_order(name: str) -> tuple[int, float, str, str]:
    """Numbers by their value, and then the tag O, and then names. B- and I- tags stand by their type."""
    if is_number(name):
        return 0, float(name), name, ""
    is_prefixed = name[1:2] == "-"
    return 1 if name == "O" else 2, 0, name[2:] if is_prefixed else name, name


def _warn_of_twins(names: Sequence[str], noun: str) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        twin = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().removesuffix("."), name)
        if twin != name:
            warn(f"the {noun}s {shown(twin)} and {shown(name)} are nearly the same, and are trained as two.")
            return
