"""The data of a user's task that compares several sequences of a record."""

import ast
import hashlib
import inspect
import textwrap
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from padless.config.options import DataOptions
from padless.data.encoding.group_encoder import GroupEncoder
from padless.data.encoding.tokenizer import Rules
from padless.planning.data_spec import TextSpec
from padless.planning.groups import GroupSplitter
from padless.planning.splitter import SplitSettings


@dataclass(frozen=True)
class GroupData(TextSpec):
    """Records that each make several sequences, which reach the loss side by side and in their order.

    A subclass has a `name`, its `fields` and `sequences`. The loss is divided by the step's records, and a record with
    a sequence over `max_length` is dropped whole. Define it in a module that can be imported: worker processes call it.
    """

    flags = ("--chat-template", "--template-args", "--train-on", "--plain-prompts", "--document-end")

    fields: ClassVar[tuple[str, ...]]
    """The fields that `sequences` gets. Every record must have each."""
    extras: ClassVar[tuple[str, ...]] = ()
    """Fields that hold a number, which each of the record's sequences has in `batch.extras`."""

    @abstractmethod
    def sequences(self, record: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        """Return a document or chat for each sequence, in any shape that padless reads, or none to drop the record.

        Raise `padless.RecordError` for a malformed record, and padless adds its file and line.
        """

    @property
    def number_fields(self) -> tuple[str, ...]:
        return self.extras

    def encoder(self, rules: Rules, options: DataOptions) -> GroupEncoder:
        return GroupEncoder(rules, options, self.fields, self.sequences)

    def splitter(self, settings: SplitSettings) -> GroupSplitter:
        return GroupSplitter(settings, extras=self.extras)

    def identity(self) -> dict[str, Any]:
        """The code of `sequences` counts too, so that an edit of it never meets a store from before."""
        identity = super().identity() | {"fields": list(self.fields), "extras": list(self.extras)}
        with suppress(OSError, SyntaxError):  # Code that was typed at a prompt has no source.
            code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(self.sequences))))
            identity["sequences"] = hashlib.sha256(code.encode()).hexdigest()
        return identity
