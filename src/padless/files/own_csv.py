"""Python's CSV parser, in an instance of our own: its limit on a cell's size would otherwise be the whole process's."""

import importlib.util
from types import ModuleType


def _without_limit() -> ModuleType:
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)  # Our own limit is on the row.
    return module


csv = _without_limit()
