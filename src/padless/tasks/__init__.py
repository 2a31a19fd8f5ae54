"""One folder for each objective. In each, `data.py` has its `DataSpec`, which needs no torch, and `task.py` its `Task`.

Nothing outside a task's folder asks which task it has: an entry point looks it up in `registry.py`, and hands it down.
"""
