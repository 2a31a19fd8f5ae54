"""What a task and its data spec share: a name, the flags that they read, and an identity."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

from padless.config.tree import Section

Value = TypeVar("Value")


def from_config(default: Value) -> Value:
    """Declare a field that takes its value from the command's option, or section of options, of the same name."""
    return dataclasses.field(default=default, kw_only=True, metadata={"from_config": True})


@dataclass(frozen=True)
class TaskSettings:
    name: ClassVar[str]
    version: ClassVar[int] = 1  # Raise it with any change of results, so that older stores and runs are not mixed in.
    flags: ClassVar[tuple[str, ...]] = ()  # Of the flags that only some tasks read, those that this one does.

    def configured(self, config: Section) -> Self:
        """Return a copy whose `from_config` fields have the config's values. It gets nothing else of the config."""
        values = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, TaskSettings):
                values[field.name] = value.configured(config)
            elif field.metadata.get("from_config"):
                values[field.name] = getattr(config, field.name, value)
        return dataclasses.replace(self, **values)

    def identity(self) -> dict[str, Any]:
        """Return, as JSON, what tells it apart beside its name and the flags: its other fields, and a later version."""
        identity: dict[str, Any] = {"version": self.version} if self.version != 1 else {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, TaskSettings) and not field.metadata.get("from_config"):
                identity[field.name] = value
        return json.loads(json.dumps(identity))
