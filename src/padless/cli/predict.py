"""`predict`."""

from padless.config import defaults
from padless.config.commands import PredictConfig
from padless.data.preparing import unused
from padless.data.store.copies import store_folder
from padless.distributed.ranks import Ranks
from padless.errors import UserError
from padless.files.inputs import SCORING, expand
from padless.files.paths import cache_folder
from padless.files.ranks import world_size
from padless.files.strict_json import to_json
from padless.models.devices import borrowed, choose_device
from padless.models.finding import find_source, require_head, with_tokenizer
from padless.models.layers import positions_of
from padless.models.weights import empty_model
from padless.tasks.registry import check_task_flags, find_task, task_of
from padless.training.checks import unused_model_flags
from padless.training.evaluator import model_to_evaluate
from padless.training.memory import memory_advice
from padless.training.predicting import predictions

# Those that leave records out, or are for training alone.
_IDLE_DATA_FLAGS = (
    "--deduplicate",
    "--max-tokens",
    "--hold-out",
    "--demonstrations",
    "--demonstrations-within",
    "--workers",
)


@memory_advice()
def run_predict(config: PredictConfig) -> None:
    if world_size() > 1:
        raise UserError("predict runs on one device, and every rank would print every line. Run it without torchrun.")
    cache = cache_folder(config.machine.cache_dir)
    name = config.model.name
    idle = unused.among(config.data, _IDLE_DATA_FLAGS, "predict takes every record as it is")
    idle |= unused.among(config.machine, ["--context-parallel"], "predict runs on one device")
    idle |= unused.among(config.model, ["--from-scratch"], "random weights predict nothing")
    unused.refuse(idle | unused_model_flags(config.model, config.data, cache))
    if store_folder(config.data.paths[0], cache):
        raise UserError(f"{config.data.paths[0]}: is a store, which may lack records. Give --data its files.")
    inputs = expand(config.data.paths, use=SCORING)

    source = find_source(config.model, find_task(config.task).model_kinds if config.task else (), cache)
    if source.kind.has_vocabulary_head:
        raise UserError(
            f"{name}: is no classifier and no reward model. Train one with --task classification, "
            "token-classification or reward. For text, use `padless generate` or `padless translate`."
        )
    require_head(source)
    task = (find_task(config.task) if config.task else task_of(source)).configured(config).for_model(source)
    check_task_flags(config, task)
    source, tokenizer = with_tokenizer(source, task.data, config.data)
    given_length = config.max_length or task.data.trained_max_length(tokenizer)
    max_length = defaults.max_length(given_length, positions_of(empty_model(source)))
    predictor = task.predictor(source, tokenizer, config.data, max_length)
    assert predictor
    device = choose_device(config.machine.device)
    with borrowed(device):
        model = model_to_evaluate(source, task, config.machine, device, Ranks(), max_length)
        for prediction in predictions(model, predictor, inputs, config.data):
            print(to_json(prediction))
