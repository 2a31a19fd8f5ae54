"""The models that a run saves at its end."""

from functools import partial
from pathlib import Path
from typing import Any

from padless.config.options import HeldOutOptions
from padless.distributed.parallelize import gathered, run_with_whole
from padless.models.devices import DTYPES
from padless.models.export import Export
from padless.models.weights import stored_tensors
from padless.optim.averaging import SMOOTHED
from padless.reports.best import best_of
from padless.reports.card import card_scores
from padless.reports.run_files import ADAPTER, MODEL
from padless.training.folder import RunFolder
from padless.training.model_setup import ReadyModel
from padless.training.state import TrainerState
from padless.training.unsharded import Weights, adapter_alone, merge, unsharded_model
from padless.training.validation import Validation


def save_models(
    model: ReadyModel, export: Export, validation: Validation, folder: RunFolder, last_step: int, source_digest: str
) -> None:
    """Write any adapter, the best model by each metric, and then the result, whose presence finishes the run."""
    selected = validation.options.selected_metric
    outputs = [(f"best-{metric}", metric) for metric in validation.options.metrics or ()] + [(MODEL, selected)]
    if model.lora:
        outputs.insert(0, (ADAPTER, selected))  # First, so that a failed merge loses nothing.
    for name, metric in outputs:
        step = best_of(validation.evaluations, metric)["step"] if metric else last_step
        with_scores = export.with_card(card_scores(validation.evaluations, step))
        with validation.using(f"best-{metric}" if metric else SMOOTHED):
            _write(name, model, with_scores, folder, source_digest)


def _write(name: str, model: ReadyModel, export: Export, folder: RunFolder, source_digest: str) -> None:
    """Have rank 0 write one of the run's models from the weights as they are now. All ranks call this."""

    def write(weights: Weights) -> None:
        folder.write_model(name, partial(_save, name, model, export, weights, source_digest))

    model.parallel.reshard()
    ranks = model.parallel.ranks
    if model.lora:
        trained = gathered(stored_tensors(model.hf_model), ranks)
        ranks.run_on_rank_zero(lambda: write(trained))
    else:
        run_with_whole(write, model.hf_model.state_dict(), DTYPES[export.dtype], ranks)


def _save(name: str, model: ReadyModel, export: Export, weights: Weights, source_digest: str, path: Path) -> None:
    source = model.source
    if model.lora is None:
        export.save(unsharded_model(model, weights), path)
    elif name == ADAPTER:
        export.save_adapter(adapter_alone(source, model.lora, source.address, source.revision, weights), path)
    else:
        export.save(merge(source, source_digest, model.lora, weights, export.dtype), path)


def result_of(options: HeldOutOptions, state: TrainerState, *, is_smoothed: bool) -> dict[str, Any]:
    """Return which weights the run's model has, or would have if it ended now."""
    metric = options.selected_metric if len(state.evaluations) > 1 else None
    step = best_of(state.evaluations, metric)["step"] if metric else state.step
    return {"step": step, "best_by": metric, "smoothed": is_smoothed}
