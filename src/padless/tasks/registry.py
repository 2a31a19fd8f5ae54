"""The built-in tasks by name, and the check that a command gives no flag of another task."""

import importlib
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from padless.config.options import TASKS
from padless.config.task_settings import TaskSettings
from padless.config.tree import Section
from padless.errors import UserError
from padless.planning.data_spec import DataSpec

if TYPE_CHECKING:
    from padless.models.kinds import ModelKind
    from padless.models.source import ModelSource
    from padless.tasks.task import Task


def find_data_spec(name: str) -> DataSpec:
    """Return the data spec of a built-in task, without importing torch."""
    return importlib.import_module(f"{_package(name)}.data").DATA_SPEC


def find_task(name: str) -> "Task":
    return importlib.import_module(f"{_package(name)}.task").TASK


def pretraining_task(kind: "ModelKind") -> "Task":
    """Return the task that a model of this kind is taken to be for, where nothing else tells."""
    return next(task for task in map(find_task, TASKS) if kind in task.model_kinds)


def task_of(source: "ModelSource") -> "Task":
    """Return the task that a saved model's config names, or else the first that takes a model of its kind."""
    name = getattr(source.config, "finetuning_task", None)
    if name in TASKS and source.kind in find_task(name).model_kinds:
        return find_task(name)
    return pretraining_task(source.kind)


def _package(name: str) -> str:
    if name not in TASKS:
        raise UserError(
            f"--task is {name!r}. Give one of {', '.join(TASKS)} or, in Python, a task of your own as "
            "padless.Trainer(..., task=MyTask())."
        )
    return f"padless.tasks.{name.replace('-', '_')}"


def check_data_flags(section: Section, spec: DataSpec, among: Collection[str] | None = None) -> None:
    """Refuse a flag that only other kinds of data read, if it is not at its default and is `among` those to check."""
    _refuse_others(section, spec, map(find_data_spec, TASKS), among)


def check_task_flags(section: Section, task: "Task", among: Collection[str] | None = None) -> None:
    """Do the same for the flags of the data and of the loss."""
    check_data_flags(section, task.data, among)
    _refuse_others(section, task, map(find_task, TASKS), among)


def _refuse_others(
    section: Section, ours: TaskSettings, others: Iterable[TaskSettings], among: Collection[str] | None
) -> None:
    others = list(others)
    for flag in section.changed():
        owners = list(dict.fromkeys(other.name for other in others if flag in other.flags))
        if owners and flag not in ours.flags and (among is None or flag in among):
            raise UserError(
                f"{flag} would do nothing: it belongs to --task {' and '.join(owners)}, and this is {ours.name}. "
                f"Leave it out, or give --task {owners[0]}."
            )
