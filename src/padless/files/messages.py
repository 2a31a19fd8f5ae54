"""Protocol buffers of other tools, from a few lines in place of generated code."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def message_class(**messages: dict[str, str]) -> Any:
    """The first of these messages. Each maps its fields, numbered from 1, to their types; a star marks a list."""
    file, kinds = descriptor_pb2.FileDescriptorProto(name="foreign.proto"), descriptor_pb2.FieldDescriptorProto
    for message, fields in messages.items():
        added = file.message_type.add(name=message)
        for number, (name, kind) in enumerate(fields.items(), 1):
            label, kind = kinds.LABEL_REPEATED if kind[0] == "*" else kinds.LABEL_OPTIONAL, kind.lstrip("*")
            typed = {"type_name": kind} if kind in messages else {"type": f"TYPE_{kind.upper()}"}
            added.field.add(name=name, number=number, label=label, **typed)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(next(iter(messages))))
