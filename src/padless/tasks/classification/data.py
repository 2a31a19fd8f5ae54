"""Texts, pairs of texts and chats, each with one label, several, or a number."""

from collections.abc import Sequence
from dataclasses import dataclass

from padless.config.options import DataOptions
from padless.config.task_settings import from_config
from padless.data.encoding.framing import Frame, FramedRules
from padless.data.encoding.labels import is_number
from padless.data.encoding.tokenizer import Rules
from padless.data.store.store import Store
from padless.errors import UserError
from padless.planning.labels import LabelledData, LabelSet, Occurrence
from padless.planning.splitter import SplitSettings
from padless.tasks.classification import labels as forms
from padless.tasks.classification.encoder import ClassificationEncoder
from padless.tasks.classification.splitter import ClassificationSplitter


@dataclass(frozen=True)
class ClassificationData(LabelledData):
    name = "classification"
    flags = ("--label-field", "--problem-type", "--chat-template", "--template-args")

    problem_type: str | None = from_config(None)

    def encoder(self, rules: Rules, options: DataOptions) -> ClassificationEncoder:
        assert isinstance(rules, FramedRules)
        return ClassificationEncoder(rules, options)

    def labelled_splitter(self, settings: SplitSettings, labels: LabelSet) -> ClassificationSplitter:
        assert settings.vocabulary
        return ClassificationSplitter(settings, Frame(**settings.vocabulary), labels)

    def find_labels(self, found: Sequence[Occurrence], stores: Sequence[Store]) -> LabelSet:
        problem_type = forms.PROBLEM_TYPES[self.problem_type] if self.problem_type else forms.problem_type_of(found)
        if problem_type == forms.REGRESSION:
            for occurrence in found:
                forms.checked_classes(occurrence, forms.NUMBER)
            if len({str(occurrence.labels) for occurrence in found}) < 2:
                raise UserError(f"{found[0].place}: all records have this one's label. Add records with another.")
            return forms.NUMBER
        flags = forms.flag_count(found) if problem_type == forms.MULTI else 0
        names = tuple(map(str, range(flags)))
        if self.labels and self.labels.problem_type == forms.MULTI and len(self.labels.names) == flags:
            names = self.labels.names
        return self.class_set(found, stores, LabelSet(names, problem_type))

    def classes_in(self, occurrence: Occurrence, labels: LabelSet) -> list[str]:
        return forms.checked_classes(occurrence, labels)

    def describe(self) -> list[tuple[str, str]]:
        labels = self.labels
        assert labels
        if labels.problem_type == forms.REGRESSION:
            return [("Labels", "a number for each record (--problem-type regression)")]
        share = "one" if labels.problem_type == forms.SINGLE else "any"
        rows = [("Labels", f"{share} of {len(labels.names):,} classes for each record: {labels.listed()}")]
        if labels.problem_type == forms.SINGLE and not self.problem_type and len(labels.names) > 2:
            if all(map(is_number, labels.names)):
                rows.append(("", "if these numbers are a quantity, give --problem-type regression"))
            elif any(len(forms.classes_of(name, LabelSet(()))) > 1 for name in labels.names):
                rows.append(("", "if a , ; or | in these stands between two labels, give --problem-type multi-label"))
        return rows


DATA_SPEC = ClassificationData()
