"""The names of classes that a table of the datasets library holds as numbers: its `ClassLabel` features."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from padless.data.readers.record import ClassNames

_BESIDE = ".{}.classes"  # Beside the JSONL file that holds a data set from memory.


def of_schema(schema: pa.Schema) -> ClassNames:
    """Return those that the library has saved with an Arrow or Parquet file."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        return _of_features(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def of_rows(rows: object) -> ClassNames:
    """Return those of a `datasets.Dataset`. Any other records have none."""
    with suppress(AttributeError):
        return _of_features(rows.features.to_dict())  # type: ignore[attr-defined]
    return {}


def save_beside(file: Path, names: ClassNames) -> None:
    file.with_name(_BESIDE.format(file.name)).write_text(json.dumps(names), encoding="utf-8")


def saved_beside(file: Path) -> ClassNames:
    with suppress(OSError, ValueError):
        return json.loads(file.with_name(_BESIDE.format(file.name)).read_bytes())
    return {}


def _of_features(features: dict[str, Any]) -> ClassNames:
    names = {}
    for column, feature in features.items():
        if isinstance(feature, list):  # A list of classes, in older versions,
            feature = feature[0]
        feature = feature.get("feature", feature)  # and in newer ones.
        if feature.get("_type") == "ClassLabel":
            names[column] = [str(name) for name in feature["names"]]
    return names
