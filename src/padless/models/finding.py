"""From a model's name to what can be known of it without its weights: its source and its tokenizer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from padless.config.options import DataOptions, ModelOptions
from padless.data.encoding.spec import EncodingSpec
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.prepare import tokenizer_for
from padless.errors import UserError
from padless.files import hub
from padless.files.folders import fetched
from padless.models.adapters import table_names
from padless.models.kinds import ModelKind
from padless.models.loaded import LoadedModel
from padless.models.source import PRESETS, ModelSource, open_loaded, open_source
from padless.models.weights import empty_model


def find_source(
    options: ModelOptions, kinds: Sequence[ModelKind], cache: Path, loaded: LoadedModel | None = None
) -> ModelSource:
    """Return the source of the `loaded` model, or else of the one that the options name, fetched from any URL."""
    tokenizer = options.tokenizer and fetched(options.tokenizer, cache)
    if loaded:
        source = open_loaded(loaded, replace(options, tokenizer=tokenizer), kinds)
    else:
        weights = options.weights and fetched(options.weights, cache)
        local = replace(options, name=fetched(options.name, cache), tokenizer=tokenizer, weights=weights)
        source = open_source(local, kinds)
    if source.adapter is None:
        return source
    empty = empty_model(source)
    source.adapter.check_mergeable(empty)
    stored_rows = source.config.get_text_config().vocab_size
    return source.resized(source.adapter.vocab_size(table_names(empty), stored_rows))


def with_tokenizer(
    source: ModelSource, spec: EncodingSpec, data: DataOptions, *, may_grow: bool = False
) -> tuple[ModelSource, Tokenizer]:
    """Load the model's tokenizer, or the one given in its place. A source that `may_grow` gets a row for each id."""
    options = source.options
    owner = source if source.folder_with(*hub.TOKENIZER_FILES) == source.folder else source.origin
    revision = None
    if options.tokenizer:
        name = options.tokenizer
    elif owner.folder in PRESETS.values():
        raise UserError(f"{options.name}: is a preset, with no tokenizer. Add --tokenizer, or give a trained model.")
    elif owner.is_local:
        name = str(owner.folder)
    else:
        name = owner.options.name
        revision = owner.revision
    tokenizer = tokenizer_for(name, data, spec, trust_remote_code=options.trust_remote_code, revision=revision)
    return source.fitted(tokenizer, may_grow=may_grow), tokenizer
