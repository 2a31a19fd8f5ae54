"""A run's scores, and the models that they choose."""

from collections.abc import Callable
from functools import partial
from typing import Any

from padless.api.networks import Built, whole_model
from padless.api.outlines import Outline
from padless.api.scoring import Scorer, TextScorer
from padless.config.commands import TrainConfig
from padless.config.options import METRICS, OF_TRANSLATIONS
from padless.evaluation.choosing import best_of
from padless.evaluation.scores import Score
from padless.models.export import Export
from padless.optim.averaging import SMOOTHED
from padless.training import loop
from padless.training.folder import MODEL, RunFolder
from padless.training.validation import Validation


def evaluation(ours: Outline, run: RunFolder, scorer: Scorer) -> Callable[[int], Score]:
    config, metrics = ours.config, ours.config.eval.metrics or ()
    assert config.plan.max_length
    texts = TextScorer(
        scorer, ours.tokenizer, config.search, config.plan.max_length, ours.data.files, config.data.target_lang
    )

    def evaluate(step: int) -> Score:
        if {*metrics}.isdisjoint(OF_TRANSLATIONS) or (not step and config.model.from_scratch):  # That would be noise.
            return scorer.losses()
        return texts(metrics, config.eval.command, partial(run.write_translations, step))

    return evaluate


def save_models(validation: Validation, built: Built, export: Export, run: RunFolder) -> None:
    """The best by each metric, and then the result."""
    options = validation.options
    copies = {f"best-{metric}": f"best-{metric}" for metric in options.metrics or ()}
    for name, copy in (copies | {MODEL: f"best-{options.select}" if options.select in METRICS else SMOOTHED}).items():
        with validation.using(copy):
            built.parallel.ranks.first(partial(run.write_model, name, partial(export.save, whole_model(built))))


def result_of(config: TrainConfig, progress: loop.Progress) -> dict[str, Any]:
    """Which weights the run's model has, or would have if it ended now."""
    is_chosen = config.eval.select in METRICS and len(progress.evaluations) > 1
    step = best_of(progress.evaluations, config.eval.watched)["step"] if is_chosen else progress.step
    return {
        "step": step,
        "best_by": config.eval.select if is_chosen else None,
        "smoothed": bool(config.optimizer.smoothing),
    }
