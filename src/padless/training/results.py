"""A run's scores, and the models that they choose."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from padless.config.commands import TrainConfig
from padless.config.options import METRICS, OF_TRANSLATIONS
from padless.models.export import Export
from padless.optim.averaging import SMOOTHED
from padless.reports.best import best_of
from padless.reports.card import card_scores
from padless.reports.run_files import ADAPTER, MODEL
from padless.training import state as loop
from padless.training.evaluator import Scorer, TextScorer
from padless.training.folder import RunFolder
from padless.training.model_setup import Built
from padless.training.resolve import Outline
from padless.training.scores import Score
from padless.training.unsharded import Weights, adapter_alone, current_weights, merge, unsharded_model
from padless.training.validation import Validation


def evaluation(ours: Outline, run: RunFolder, scorer: Scorer) -> Callable[[int], Score]:
    config, metrics = ours.config, ours.config.eval.metrics or ()
    texts = TextScorer(scorer, ours.tokenizer, config.search, ours.data.max_length, ours.data.files)

    def evaluate(step: int) -> Score:
        if {*metrics}.isdisjoint(OF_TRANSLATIONS) or (not step and config.model.from_scratch):  # That would be noise.
            return scorer.losses()
        return texts(metrics, config.eval.command, partial(run.write_translations, step))

    return evaluate


def save_models(ours: Outline, validation: Validation, built: Built, export: Export, run: RunFolder, last: int) -> None:
    """Any adapter, the best model by each metric, and then the result. `last` is the step that the run has reached."""
    options, source, done = validation.options, ours.source, validation.evaluations

    def save(name: str, plan: Export, weights: Weights, folder: Path) -> None:
        if built.adapter is None:
            plan.save(unsharded_model(built, weights), folder)
        elif name == ADAPTER:
            plan.save_adapter(adapter_alone(source, built.adapter, source.address, source.revision, weights), folder)
        else:
            plan.save(
                merge(source, ours.definition.inputs["starting model"], built.adapter, weights, plan.dtype), folder
            )

    chosen = options.select if options.select in METRICS else None
    best = [(f"best-{metric}", metric) for metric in options.metrics or ()]
    for name, metric in (*[(ADAPTER, chosen)] * bool(built.adapter), *best, (MODEL, chosen)):
        plan = export.with_card(card_scores(done, best_of(done, metric)["step"] if metric else last))
        with validation.using(f"best-{metric}" if metric else SMOOTHED):
            write = partial(save, name, plan, current_weights(built, but_frozen=True))
            built.parallel.ranks.run_on_rank_zero(partial(run.write_model, name, write))
        del write


def result_of(config: TrainConfig, progress: loop.TrainerState) -> dict[str, Any]:
    """Which weights the run's model has, or would have if it ended now."""
    is_chosen = config.eval.select in METRICS and len(progress.evaluations) > 1
    step = best_of(progress.evaluations, config.eval.watched)["step"] if is_chosen else progress.step
    return {
        "step": step,
        "best_by": config.eval.select if is_chosen else None,
        "smoothed": bool(config.optimizer.smoothing),
    }
