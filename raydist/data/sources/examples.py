"""Finds the features of a serialized `tf.train.Example` or `SequenceExample`, without TensorFlow."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

_TYPES = {1: "string", 2: "float32", 3: "int64"}
# The outer layers of both messages. Values stay bytes, which halves the time to find the names.
_SCHEMA = """
name: "raydist.proto" syntax: "proto3"
message_type {
  name: "Example"
  field { name: "context" number: 1 type_name: ".Map" }
  field { name: "lists" number: 2 type_name: ".Map" }
}
message_type {
  name: "Map"
  field { name: "named" number: 1 label: LABEL_REPEATED type_name: ".Map.NamedEntry" }
  nested_type {
    name: "NamedEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_BYTES }
  }
}
message_type { name: "Steps" field { name: "step" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
"""
_MESSAGES: Any = message_factory.GetMessages(
    [text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())]
)


@dataclasses.dataclass(frozen=True)
class Feature:
    """Describes one feature of the records.

    Attributes:
        is_list: Whether it is a `SequenceExample`'s feature list, with values for each step.
        dtype: Its type, or `None` as long as no record has given it a value.
    """

    name: str
    is_list: bool
    dtype: str | None


def features(records: Iterable[bytes]) -> dict[str, Feature]:
    """Returns the features of some records, by column name.

    A feature list with the name of a context feature gets `[]` after its name. Records that are
    concatenated parse as one record, with the features of all.
    """
    found: dict[tuple[bool, str], str | None] = {}
    for data in records:
        example = _MESSAGES["Example"].FromString(data)
        for is_list, named in ((False, example.context.named), (True, example.lists.named)):
            for name in named:
                if not found.get((is_list, name)):
                    value = named[name]
                    steps = _MESSAGES["Steps"].FromString(value).step if is_list else [value]
                    # A value's first byte holds the number of the one field that it has.
                    found[is_list, name] = next((_TYPES[v[0] >> 3] for v in steps if v), None)
    return {
        f"{name}[]" if is_list and (False, name) in found else name: Feature(name, is_list, dtype)
        for (is_list, name), dtype in found.items()
    }
