"""Protocol buffers of other tools, from a few lines in place of generated code."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def message_class(**messages: dict[str, str]) -> Any:
    """Return the class of the first of these messages.

    Each maps its fields, which are numbered from 1, to their types. A star before a type marks a repeated field.
    """
    file = descriptor_pb2.FileDescriptorProto(name="foreign.proto")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, (name, declaration) in enumerate(fields.items(), 1):
            label = "LABEL_REPEATED" if declaration.startswith("*") else "LABEL_OPTIONAL"
            type_name = declaration.removeprefix("*")
            if type_name in messages:
                message.field.add(name=name, number=number, label=label, type_name=type_name)
            else:
                message.field.add(name=name, number=number, label=label, type=f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(next(iter(messages))))
