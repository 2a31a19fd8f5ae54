"""JSON that any parser reads."""

import json
import math
from typing import Any


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)
