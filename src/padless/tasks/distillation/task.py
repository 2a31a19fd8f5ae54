"""The KL divergence from a teacher at each target, with any share of the cross-entropy."""

from collections.abc import Sequence
from dataclasses import dataclass

from padless.batching.micro_batch import MicroBatch
from padless.config.options import DistillationOptions
from padless.config.task_settings import from_config
from padless.config.tree import leaves
from padless.data.store.manifest import Ledger
from padless.errors import UserError
from padless.models.packed import PackedModel, Sums
from padless.nn.divergence import FIGURES, DivergenceSettings
from padless.tasks.distillation.data import DATA_SPEC
from padless.tasks.language_modeling import LanguageModeling, by_label


@dataclass(frozen=True)
class DistillationTask(LanguageModeling):
    name = "distillation"
    flags = tuple(leaf.flag for leaf in leaves(DistillationOptions))
    metric_names = ("loss", "perplexity", "accuracy", "teacher_agreement")

    distillation: DistillationOptions = from_config(DistillationOptions())

    @property
    def teacher(self) -> str:
        if self.distillation.teacher is None:
            raise UserError("--task distillation needs a model to learn from. Add --teacher MODEL.")
        return self.distillation.teacher

    def loss(self, model: PackedModel, batch: MicroBatch) -> Sums:
        assert model.teacher
        options = self.distillation
        settings = DivergenceSettings(options.kl, options.temperature, options.cross_entropy_share)
        teacher_output = model.teacher.run(batch)
        result = model.run(batch).divergence(teacher_output, settings)
        sums = dict(zip(FIGURES, result.figures.sum(0), strict=False))
        return sums | {"loss": result.total} | by_label(batch, result.figures[:, 0])

    def describe(self, ledgers: Sequence[Ledger]) -> list[tuple[str, str]]:
        options = self.distillation
        text = f"{options.kl} KL from {self.teacher}, at temperature {options.temperature:g}"
        if options.cross_entropy_share:
            text += f", with a share of {options.cross_entropy_share:g} for the cross-entropy"
        return [("Loss", text)]


TASK = DistillationTask(DATA_SPEC)
