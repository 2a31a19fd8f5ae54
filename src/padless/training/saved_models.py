"""Whether the models that a run has saved are whole. No weight is read, so a folder at a URL is quickly checked."""

import json
from collections.abc import Collection

from padless.files.folders import Folder
from padless.models.export import CARD
from padless.training.layout import ADAPTER, MODEL

_LENGTH_BYTES = 8  # A safetensors file begins with the length of its header.


def damaged_file(folder: Folder, expected: Collection[str]) -> str | None:
    """Return the first file that is missing or cut. The result must hold the `expected` ones beside its weights."""
    missing = set(expected) - set(folder.names(MODEL)) - {CARD}
    if missing:
        return f"{MODEL}/{min(missing)}"
    models = [name for name in folder.names() if name in (MODEL, ADAPTER) or name.startswith("best-")]
    for model in sorted(models):
        names = folder.names(model)
        if model == MODEL and not any(name.endswith(".safetensors") for name in names):
            return f"{model}/model.safetensors"
        for name in sorted(names):
            if not _is_whole(folder, f"{model}/{name}", names):
                return f"{model}/{name}"
    return None


def _is_whole(folder: Folder, file: str, siblings: list[str]) -> bool:
    try:
        if file.endswith(".safetensors"):
            return _has_all_tensors(folder, file)
        if file.endswith(".json"):
            content = json.loads(folder.read(file) or "")
            return not file.endswith(".index.json") or set(content["weight_map"].values()) <= set(siblings)
    except (ValueError, KeyError, TypeError, AttributeError):
        return False
    return True


def _has_all_tensors(folder: Folder, file: str) -> bool:
    size = folder.size(file)
    if size < _LENGTH_BYTES:
        return False
    start = _LENGTH_BYTES + int.from_bytes(folder.head(file, _LENGTH_BYTES), "little")
    if start > size:
        return False
    header = json.loads(folder.head(file, start)[_LENGTH_BYTES:])
    header.pop("__metadata__", None)
    return start + max(tensor["data_offsets"][1] for tensor in header.values()) == size
