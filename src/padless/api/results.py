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
from padless.reports.card import card_scores
from padless.training import loop
from padless.training.folder import RunFolder
from padless.training.layout import ADAPTER, MODEL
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


def save_models(validation: Validation, built: Built, export: Export, run: RunFolder, progress: loop.Progress) -> None:
    """The best by each metric, and then the result, which with LoRA comes after its adapter."""
    options, done = validation.options, progress.evaluations
    metrics: dict[str, str | None] = {f"best-{metric}": metric for metric in options.metrics or ()}
    for name, metric in (metrics | {MODEL: options.select if options.select in METRICS else None}).items():
        step = best_of(done, metric)["step"] if metric else progress.step
        with validation.using(f"best-{metric}" if metric else SMOOTHED):
            model, scored = whole_model(built, export.dtype), export.with_card(card_scores(done, step))
            if built.adapter and name == MODEL:
                built.parallel.ranks.first(partial(run.write_model, ADAPTER, partial(scored.save_adapter, model)))
            built.parallel.ranks.first(partial(run.write_model, name, partial(scored.save, model)))
            del model


def result_of(config: TrainConfig, progress: loop.Progress) -> dict[str, Any]:
    """Which weights the run's model has, or would have if it ended now."""
    is_chosen = config.eval.select in METRICS and len(progress.evaluations) > 1
    step = best_of(progress.evaluations, config.eval.watched)["step"] if is_chosen else progress.step
    return {
        "step": step,
        "best_by": config.eval.select if is_chosen else None,
        "smoothed": bool(config.optimizer.smoothing),
    }
