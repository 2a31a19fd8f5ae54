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
from padless.models.heads import Head, apply_settings
from padless.models.kinds import ModelKind
from padless.models.loaded import LoadedModel
from padless.models.lora_targets import table_names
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


def with_head(source: ModelSource, head: Head | None, tokenizer: Tokenizer, task: str) -> ModelSource:
    """Return the classifier with the head that `task` trains. One that means the same keeps its weights."""
    if head is None:
        return source
    name = source.options.name
    settings = head.settings() | {"finetuning_task": task}
    is_new = not head.continues(source.head)
    is_fresh_in_memory = source.loaded and source.head and source.head.continues(Head.unnamed(len(head.labels)))
    if is_new and source.loaded and not is_fresh_in_memory:
        raise UserError(
            f"{name}: its head is for other labels than the data's {len(head.labels):,}. Load it with "
            f"num_labels={len(head.labels)} and no id2label, or give its name or folder."
        )
    if is_new and not source.loaded and source.adapter and source.adapter.head_settings:
        raise UserError(
            f"{name}: is an adapter whose head is for other labels than the data's. Merge it with `padless export`, "
            "and give --model that."
        )
    if source.kind.is_causal and not source.kind.classifies_tokens:
        settings["pad_token_id"] = _pad_id(source, tokenizer, is_new=is_new)
    if source.loaded:  # It is trained in place, so it learns its labels too.
        apply_settings(source.loaded.base.config, settings)
        source = replace(source, head=head)
    return source.with_head_settings(settings)


def _pad_id(source: ModelSource, tokenizer: Tokenizer, *, is_new: bool) -> int | None:
    """Return the id that a decoder's sequence head skips at the end. A new head gets the one that batches will hold."""
    own = getattr(source.config.get_text_config(), "pad_token_id", None)
    if not is_new and not (source.loaded and own is None):
        return own
    candidates = (tokenizer.hf_tokenizer.pad_token_id, own, tokenizer.hf_tokenizer.eos_token_id)
    return next((each for each in candidates if each is not None), None)


def require_head(source: ModelSource) -> None:
    """Refuse a classifier that has not been trained as one, whose results would be random."""
    if source.has_new_head and not source.options.from_scratch:
        raise UserError(
            f"{source.options.name}: has no trained head for this task, so its results would be random. Give --model "
            "one that `padless train` has saved, or the --task that it was trained for."
        )
