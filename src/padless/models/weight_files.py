"""A model's weights in transformers' files, read and written without ever holding them all."""

import json
import re
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, cached_file

from padless.config.options import Precision
from padless.errors import UserError, cause, warn
from padless.models.devices import DTYPES, HOST
from padless.models.layers import layer_stack
from padless.models.lazy import ALL_ROWS, as_lazy, from_rows, read
from padless.models.lora_targets import is_multimodal
from padless.models.source import ModelSource

FILE_BYTES = 5 * 10**9  # Of a saved model, unless a single layer, or all that is in no layer, is larger.
_ENTRIES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)  # In transformers' order.


def unread_tensors(source: ModelSource) -> dict[str, Tensor]:
    """Return a lazy tensor for each that the source's files hold. Files on the Hub are fetched."""
    tensors: dict[str, Tensor] = {}
    for file in _files(source):
        if file.suffix == ".safetensors":
            for name, like in load_state_dict(str(file), map_location="meta").items():
                tensors[name] = from_rows(partial(_read_rows, file, name), like)
        else:  # transformers maps such a file into memory, where only what is touched is read.
            tensors |= {name: as_lazy(tensor) for name, tensor in load_state_dict(str(file)).items()}
    return tensors


def _files(source: ModelSource) -> list[Path]:
    location = str(source.folder) if source.is_local else source.options.name
    find = partial(cached_file, location, revision=source.revision)
    own_entry = getattr(source.config, "transformers_weights", None)
    for name in [own_entry] if own_entry else _ENTRIES:
        entry = find(name, _raise_exceptions_for_missing_entries=False)
        if entry and name.endswith(".index.json"):
            names = set(json.loads(Path(entry).read_bytes())["weight_map"].values())
            return [Path(find(name)) for name in sorted(names)]
        if entry:
            return [Path(entry)]
    raise FileNotFoundError(f"it has no {SAFE_WEIGHTS_NAME}")


def _read_rows(file: Path, name: str, rows: slice) -> Tensor:
    """Each read maps the file anew, so that its pages leave this process with the tensor."""
    with safe_open(file, "pt") as tensors:
        whole = tensors.get_slice(name)[...]
    return whole if rows == ALL_ROWS else whole[rows]


def ignored_patterns(source: ModelSource, model: PreTrainedModel) -> list[str]:
    """Return those of the weights that a multimodal model's class passes over in its files, as a head for drafts."""
    if not (source.kind.writes_text and is_multimodal(model)):
        return []
    return sorted(model._keys_to_ignore_on_load_unexpected or ())


def ignored_tensors(source: ModelSource, model: PreTrainedModel) -> dict[str, Tensor]:
    """Return those weights of the source's files, lazily."""
    origin = source.origin
    patterns = ignored_patterns(source, model)
    has_files = not (origin.loaded or origin.options.from_scratch or origin.options.weights or origin.four_bit)
    if not (patterns and has_files):
        return {}
    try:
        stored = unread_tensors(origin)
    except OSError as error:
        warn(f"{origin.options.name} can no longer be read ({cause(error)}), so weights that it never loaded are lost.")
        return {}
    return {name: tensor for name, tensor in stored.items() if re.search("|".join(patterns), name)}


def keep_stored_names(model: PreTrainedModel, loaded: PreTrainedModel) -> None:
    """Make an empty model save its weights in the names and forms that `loaded` found, but for obsolete ones."""
    conversions = getattr(loaded, "_weight_conversions", None)
    if conversions is not None:
        obsolete = [conversion.source_patterns for conversion in get_checkpoint_conversion_mapping("legacy")]
        model._weight_conversions = [each for each in conversions if each.source_patterns not in obsolete]


def write_weights(model: PreTrainedModel, precision: Precision, folder: Path, others: Mapping[str, Tensor]) -> None:
    """Save the model as `save_pretrained` does, but read and cast its weights a file at a time.

    Those of the `others` whose names the model lacks are saved too, as they are.
    """
    files = []
    names: set[str] = set()
    for number, part in enumerate(_parts(model, DTYPES[precision].itemsize)):
        model.save_pretrained(folder, state_dict=_read_as(part, precision), max_shard_size=sys.maxsize)
        files.append((folder / SAFE_WEIGHTS_NAME).rename(folder / f"part-{number}.safetensors"))
        names.update(load_state_dict(str(files[-1]), map_location="meta"))
    if others.keys() - names:
        files.append(folder / "others.safetensors")
        save_file({name: read(others[name]) for name in others.keys() - names}, files[-1], {"format": "pt"})
    if len(files) == 1:
        files[0].rename(folder / SAFE_WEIGHTS_NAME)
        return
    file_of: dict[str, str] = {}
    total_size = 0
    for number, file in enumerate(files, 1):  # Only now, as `save_pretrained` removes the files of such names.
        shard = file.rename(folder / _shard_name(number, len(files)))
        for name, like in load_state_dict(str(shard), map_location="meta").items():
            file_of[name] = shard.name
            total_size += like.nbytes
    index = {"metadata": {"total_size": total_size}, "weight_map": file_of}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _shard_name(number: int, count: int) -> str:
    return f"model-{number:05d}-of-{count:05d}.safetensors"


def _parts(model: PreTrainedModel, bytes_per_value: int) -> list[dict[str, Tensor]]:
    """Return the tensors of each file. transformers must find together those that it converts, and those that are tied.

    So each layer stays in one file, and all that is in no layer goes into the first.
    """
    tensors = model.state_dict(keep_vars=True)
    part_of: dict[Tensor, int] = {}
    sizes = [0]
    layers = [dict.fromkeys(layer.state_dict(keep_vars=True).values()) for layer in layer_stack(model)]
    outside = set(tensors.values()).difference(*layers)
    for group in (outside, *layers):
        size = sum(tensor.numel() for tensor in group) * bytes_per_value
        if sizes[-1] and sizes[-1] + size > FILE_BYTES:
            sizes.append(0)
        sizes[-1] += size
        part_of = dict.fromkeys(group, len(sizes) - 1) | part_of
    parts: dict[int, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        parts.setdefault(part_of[tensor], {})[name] = tensor
    return list(parts.values())


def _read_as(tensors: dict[str, Tensor], precision: Precision) -> dict[str, Tensor]:
    """Return the tensors on the host, in this precision. Those that were tied stay so."""
    values: dict[Tensor, Tensor] = {}
    for tensor in dict.fromkeys(tensors.values()):
        values[tensor] = read(tensor).to(HOST, DTYPES[precision] if tensor.is_floating_point() else tensor.dtype)
        if isinstance(tensor, nn.Parameter) and not values[tensor].isfinite().all():
            raise UserError(
                f"Some weights are not finite in {precision}, so no model was saved. Try --save-dtype fp32."
            )
    return {name: values[tensor] for name, tensor in tensors.items()}
