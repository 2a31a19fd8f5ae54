"""A second model, which reads the same ids as the one that trains and is never changed: a teacher, or a reference."""

from dataclasses import replace
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from padless.config.options import Frozen, ModelOptions, Precision
from padless.data.encoding.tokenizer import Tokenizer, load_tokenizer
from padless.errors import UserError, naming
from padless.files import hub
from padless.models.adapters import freeze
from padless.models.devices import HOST
from padless.models.finding import find_source
from padless.models.layers import positions_of
from padless.models.source import ModelSource
from padless.models.weights import empty_model


def find_second(flag: str, name: str, first: ModelSource, tokenizer: Tokenizer | None, cache: Path) -> ModelSource:
    """Return the source of the model that `flag` names. Refuse one to which `tokenizer`'s ids mean other tokens.

    Its embedding may have more or fewer unused rows than that of the `first`.
    """
    options = ModelOptions(name=name, trust_remote_code=first.options.trust_remote_code)
    with naming(flag):
        second = find_source(options, [first.kind], cache)
        if second.options.from_scratch:
            raise UserError(f"{name}: is a preset, with no weights. Give a trained model.")
        if tokenizer:
            _check_vocabulary(second, first, tokenizer)
    return second


def with_teacher(
    source: ModelSource, name: str | None, tokenizer: Tokenizer | None, cache: Path, max_length: int | None
) -> ModelSource:
    """Return the source with the teacher of this name, if there is one. `max_length` is the value of that flag."""
    if name is None:
        return source
    teacher = find_second("--teacher", name, source, tokenizer, cache)
    positions = positions_of(empty_model(teacher))
    if max_length and positions and max_length > positions:
        raise UserError(
            f"--max-length is {max_length}, but the teacher has {positions} positions. Give {positions} or less."
        )
    return replace(source, teacher=teacher)


def common_positions(source: ModelSource) -> int | None:
    """Return the length of the longest sequence that the model and any teacher have positions for, if either tells."""
    limits = [positions_of(empty_model(each)) for each in (source, source.teacher) if each]
    return min(filter(None, limits), default=None)


def empty_teacher(source: ModelSource, precision: Precision | None) -> PreTrainedModel | None:
    """Return the source's teacher on the meta device, with its weights in the types in which it runs."""
    if source.teacher is None:
        return None
    empty = empty_model(source.teacher)
    freeze(empty, frozen_type(precision), HOST)
    return empty


def _check_vocabulary(second: ModelSource, first: ModelSource, tokenizer: Tokenizer) -> None:
    name = second.options.name
    rows = second.config.get_text_config().vocab_size
    folder = second.folder_with(*hub.TOKENIZER_FILES)
    if not hub.read_files(folder, hub.TOKENIZER_FILES):
        first_rows = first.config.get_text_config().vocab_size
        if rows != first_rows or first.added_ids:
            raise UserError(
                f"{name}: holds no tokenizer, and does not have just the ids of {first.options.name}, so nothing shows "
                "that they have one vocabulary. Save its tokenizer in its folder."
            )
        return

    ours = tokenizer.vocabulary
    theirs = load_tokenizer(str(folder), trust_remote_code=second.options.trust_remote_code).vocabulary
    differing = {token for token, _ in ours.items() ^ theirs.items()}
    if differing:
        token = min(differing, key=lambda token: (ours.get(token, theirs.get(token)), token))
        remedy = f"Give a model with the same tokenizer or, for a --model that can read it, --tokenizer {name}"
        if tokenizer.is_extended and token not in theirs:
            remedy = "Leave out --add-tokens, or give a model that has learnt them"
        raise UserError(
            f"{name}: has another vocabulary than {tokenizer.name}: {len(differing):,} of their tokens differ, such "
            f"as {token!r}, which has {_id_of(token, theirs)} there and {_id_of(token, ours)} here. {remedy}."
        )
    if tokenizer.size > rows:
        raise UserError(f"{name}: has {rows} rows in its embedding, for {tokenizer.size} ids. Give another model.")


def _id_of(token: str, vocabulary: dict[str, int]) -> str:
    return f"the id {vocabulary[token]}" if token in vocabulary else "no id"


def frozen_type(precision: Precision | None) -> Frozen:
    """Return the narrowest type for frozen linear layers that changes no result, as autocast rounds them anyway."""
    return "bf16" if precision == "bf16" else "fp32"


def probed_weights(model: PreTrainedModel) -> list[nn.Parameter]:
    """Return small weights whose gradients pass through every layer, so that probing takes little memory."""
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]
    return vectors or [model.get_input_embeddings().weight]
