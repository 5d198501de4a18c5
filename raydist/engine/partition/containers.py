"""Describes the ops on containers, which are TensorFlow's tensor lists and optionals.

Loops and branches keep in them what their gradients need. All items of one container have the same
placement.
"""

from typing import NamedTuple

import tensorflow as tf

from raydist.engine.partition.graph import Node, Value


class Access(NamedTuple):
    """Says what an op does with a container.

    Attributes:
        put: The index of the input that goes into the container.
        got: The index of the output that comes out of it.
        shape: The index of the input that holds an item's shape.
        is_stacked: Whether the `put` or `got` tensor is many items, along its first axis.
    """

    put: int | None = None
    got: int | None = None
    shape: int | None = None
    is_stacked: bool = False


_ACCESSES = {
    "EmptyTensorList": Access(shape=0),
    "TensorListReserve": Access(shape=0),
    "TensorListFromTensor": Access(put=0, shape=1, is_stacked=True),
    "TensorListScatterV2": Access(put=0, shape=2, is_stacked=True),
    "TensorListScatterIntoExistingList": Access(put=1, is_stacked=True),
    "TensorListSetItem": Access(put=2),
    "TensorListPushBack": Access(put=1),
    "TensorListGetItem": Access(got=0, shape=2),
    "TensorListPopBack": Access(got=1, shape=1),
    "TensorListStack": Access(got=0, shape=1, is_stacked=True),
    "TensorListGather": Access(got=0, shape=2, is_stacked=True),
    "TensorListResize": Access(),
    "TensorListLength": Access(),
    "TensorListElementShape": Access(),
    "OptionalNone": Access(),
    "OptionalHasValue": Access(),
    "OptionalFromValue": Access(put=0),
    "OptionalGetValue": Access(got=0),
}
_OF_ANY_TYPE = ("ZerosLike", "AddN", "FakeParam")


def is_container(value: Value) -> bool:
    return bool(value.dtype == tf.variant)


def access_of(node: Node) -> Access | None:
    """Returns what a node does with a container, or `None` if it is no known container op.

    A container that is nested in another counts as part of it, and not as an item.
    """
    if node.op in _OF_ANY_TYPE:
        return Access() if is_container(node.outputs[0]) else None
    access = _ACCESSES.get(node.op)
    if access is None or (node.op.startswith("Optional") and len(node.inputs + node.outputs) > 2):
        return None
    item = item_of(node, access)
    is_nested = node.attrs.get("element_dtype") == tf.variant.as_datatype_enum
    return Access() if is_nested or (item and is_container(item)) else access


def item_of(node: Node, access: Access) -> Value | None:
    """Returns the tensor that a node puts into a container or gets out of it, if any."""
    if access.put is not None:
        return node.inputs[access.put]
    return None if access.got is None else node.outputs[access.got]


def containers_of(node: Node) -> list[Value]:
    """Returns the containers among a node's inputs and outputs."""
    return list(filter(is_container, [*node.inputs, *node.outputs]))
