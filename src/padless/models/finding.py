"""From a model's name to what can be known of it without its weights: its source, tokenizer and limit."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from padless.config import defaults
from padless.config.options import DataOptions, ModelOptions
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.prepare import tokenizer_for
from padless.errors import UserError
from padless.files import hub
from padless.files.folders import fetched
from padless.files.inputs import TRAINING, Use
from padless.models.adapters import table_names
from padless.models.layers import positions_of
from padless.models.source import PRESETS, ModelSource, is_preset, open_source
from padless.models.weights import empty_model
from padless.tasks.translation.new_vocabulary import vocabulary_for


def find_source(
    options: ModelOptions, task: str, cache: Path, datas: Sequence[DataOptions] = (), use: Use = TRAINING
) -> ModelSource:
    """A new translation model takes its vocabulary from `datas`."""
    tokenizer, weights = (name and fetched(name, cache) for name in (options.tokenizer, options.weights))
    if task == "translation" and datas and is_preset(options.name):
        tokenizer = vocabulary_for(tokenizer, datas, cache, use=use)
    options = replace(options, name=fetched(options.name, cache), tokenizer=tokenizer, weights=weights)
    source = open_source(options, task)
    if source.adapter:
        empty = empty_model(source)
        source.adapter.check_mergeable(empty)
        tables = table_names(empty)
        return source.resized(source.adapter.vocab_size(tables, source.config.get_text_config().vocab_size))
    return source


def find_model(
    options: ModelOptions,
    task: str,
    cache: Path,
    data: DataOptions,
    trained_on: Sequence[DataOptions] = (),
    use: Use = TRAINING,
) -> tuple[ModelSource, Tokenizer]:
    """One that is to be `trained_on` some data grows to fit its tokenizer."""
    source = find_source(options, task, cache, trained_on, use)
    options = source.options
    owner = source if source.folder_with(*hub.TOKENIZER_FILES) == source.folder else source.origin
    if owner.folder in PRESETS.values() and not options.tokenizer:
        raise UserError(f"{options.name}: is a preset, with no tokenizer. Add --tokenizer, or give a trained model.")
    name = options.tokenizer or (str(owner.folder) if owner.is_local else owner.options.name)
    revision = None if options.tokenizer else owner.revision
    tokenizer = tokenizer_for(name, data, task, trust_remote_code=options.trust_remote_code, revision=revision)
    return source.fitted(tokenizer, may_grow=bool(trained_on)), tokenizer


def max_length_of(source: ModelSource, given: int | None) -> int:
    return defaults.max_length(given, positions_of(empty_model(source)), source.task)
