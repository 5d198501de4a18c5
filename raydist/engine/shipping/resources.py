"""Finds and sends what a graph refers to only by a handle or a name.

That is lookup tables and other resources, variables that the model doesn't list, asset files and
custom ops.
"""

import contextlib
import gc
import os
import pathlib
import sys
import tempfile
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat, pickling, tf_compat
from raydist.engine.model import reachable
from raydist.engine.partition.graph import Graph, Node
from raydist.engine.partition.graph_reader import resource_number
from raydist.engine.types import KerasModel, Tensor
from raydist.errors import ModelError

TfResource = tf.saved_model.experimental.TrackableResource
MUTABLE = tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable


def owners_of(handles: Sequence[Tensor]) -> list[object | None]:
    """Returns the variable or resource that owns each handle, or `None`.

    A handle doesn't know its owner, so this asks the garbage collector.
    """
    holders = gc.get_referrers(*handles) if handles else []
    # An object refers to its attributes either directly or through its dict.
    holders += gc.get_referrers(*holders) if holders else []
    found = {
        id(value): holder
        for holder in holders
        if issubclass(type(holder), tf.Variable | TfResource)
        for value in vars(holder).values()
    }
    return [found.get(id(handle)) for handle in handles]


def sendable(owner: object, handle: Tensor, number: int, graph: Graph) -> object:
    """Returns what to pickle for one of a graph's handles: its owner, or a plain copy of a table.

    A table from a SavedModel would otherwise be filled again, from a file that workers may not
    have.
    """
    if isinstance(owner, (tf.Variable, tf.lookup.StaticHashTable, *MUTABLE)):
        return owner
    uses = [
        node
        for node in graph.walk()
        if node.op.startswith("LookupTable") and resource_number(node.inputs[0]) == number
    ]
    typed = next((node for node in uses if "Tin" in node.attrs), None)
    if not typed:
        if owner is None:
            raise _refusal(number, graph)
        return owner
    key, value = (tf.as_dtype(typed.attrs[name]) for name in ("Tin", "Tout"))
    items = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key, Tvalues=value)
    is_static = items.values.shape.rank == 1 and not any(node.writes for node in uses)
    return pickling.table(is_static, key, value, tf.zeros(items.values.shape[1:], value), items)


def _refusal(number: int, graph: Graph) -> ModelError:
    user = next(node for node in graph.walk() if node.definition and number in node.reads)
    return ModelError(
        f"The step's op {user.op} ({user.line or user.name}) uses state that only this process has, "
        "such as an iterator or a queue. Pass its values with the batch: tf.data.Dataset.zip "
        "joins two datasets."
    )


def as_resource(owner: Any) -> object:
    """Returns an owner as `Program.resources` holds it: a variable itself, and else its handle."""
    return owner if isinstance(owner, tf.Variable | None) else owner.resource_handle


def reduce(resource: object) -> pickling.Reduced:
    """Returns how to pickle any resource, such as a tokenizer's model, as a SavedModel."""
    holder = tf.Module()
    holder.resource = resource
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(holder, folder)
        paths = filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*"))
        return _load, ({str(path.relative_to(folder)): path.read_bytes() for path in paths},)


def _load(files: dict[str, bytes]) -> object:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            path = pathlib.Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return tf.saved_model.load(folder).resource


def inline_assets(graph: Graph) -> None:
    """Replaces each read of a constant path, such as an asset's, with the file's contents."""
    for each in graph.graphs():
        for at, node in enumerate(each.nodes):
            source = node.inputs[0].node if node.op == "ReadFile" else None
            if source and source.op == "constant" and os.path.isfile(path := source.attrs["value"]):
                contents = pathlib.Path(os.fsdecode(path)).read_bytes()
                each.nodes[at] = Node("constant", [], node.outputs, {"value": contents})


def op_libraries(ops: Collection[str]) -> list[types.ModuleType]:
    """Returns the modules whose import registers those of the ops that are not TensorFlow's own."""
    custom = [op for op in ops if not hasattr(tf.raw_ops, op)]
    if not custom:
        return []
    return [
        module
        for module in list(sys.modules.values())
        if any(_has_op(value, custom) for value in list(getattr(module, "__dict__", {}).values()))
    ]


def _has_op(value: object, ops: Collection[str]) -> bool:
    """Returns whether a value is a module from `tf.load_op_library` that has one of the ops."""
    is_library = type(value) is types.ModuleType and "_IS_TENSORFLOW_PLUGIN" in vars(value)
    return is_library and any(op in vars(value) for op in ops)


# Checkpoints name the variables by this.
_VARIABLES = "_raydist_captured"
_TABLES = "_raydist_tables"


class TableVariable:
    """Keeps a mutable lookup table's keys and values in a variable, which checkpoints can hold."""

    def __init__(self, table: tf.lookup.experimental.MutableHashTable) -> None:
        self.table = table
        self._dtypes = (table.key_dtype, table.value_dtype)
        # A dense table exports its buckets, whose order matters.
        self._is_sorted = isinstance(table, tf.lookup.experimental.MutableHashTable)
        self.variable = tf_compat.scratch_variable(tf.uint8)
        self._synced = b""
        self.store()

    def store(self) -> None:
        """Copies the table into the variable. Equal tables give equal bytes in any process."""
        with tf.init_scope(), tf.device("CPU:0"):
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=self.table.resource_handle,
                Tkeys=self._dtypes[0],
                Tvalues=self._dtypes[1],
            )
            if self._is_sorted:
                order = np.argsort(keys.numpy())
                keys = tf.gather(keys, order)
                values = tf.gather(values, order)
            serialized = [tf.io.serialize_tensor(keys), tf.io.serialize_tensor(values)]
            self._synced = tf.io.serialize_tensor(serialized).numpy()
            copies.assign_total(self.variable, np.frombuffer(self._synced, np.uint8), 0)

    def load(self) -> None:
        """Copies the variable into the table, if it was assigned other bytes."""
        stored = copies.of(self.variable, 0).numpy().tobytes()
        if stored != self._synced:
            serialized = tf.io.parse_tensor(stored, tf.string)
            keys, values = map(tf.io.parse_tensor, serialized, self._dtypes)
            tf.raw_ops.LookupTableImportV2(
                table_handle=self.table.resource_handle, keys=keys, values=values
            )
            self._synced = stored


def attach(model: KerasModel, handles: Sequence[Tensor]) -> None:
    """Makes the state behind a step's handles reachable from the model, if it isn't yet.

    A `tf.random.Generator`'s state is an example. It is then saved, recovered and copied back as
    the model's other variables are.
    """
    roots = {"model": model, "seed_generator": keras_compat.existing_seed_generator()}
    stored = map(keras_compat.stored, reachable.find(roots).all_variables())
    known = {id(each.handle) for each in stored if each is not None}
    owners = owners_of([each for each in handles if id(each) not in known])
    tables = [TableVariable(owner) for owner in owners if isinstance(owner, MUTABLE)]
    variables = [owner for owner in owners if isinstance(owner, tf.Variable)]
    keras_compat.set_untracked(model, _VARIABLES, [*variables, *(x.variable for x in tables)])
    keras_compat.set_untracked(model, _TABLES, tables)


def attached_variables(model: KerasModel) -> list[tf.Variable]:
    return list(vars(model)[_VARIABLES])


def tables_of(model: KerasModel) -> list[TableVariable]:
    """Returns the mutable tables that `attach` has found."""
    return list(vars(model).get(_TABLES, ()))


@contextlib.contextmanager
def detached(model: KerasModel) -> Iterator[None]:
    """Hides what `attach` has added to the model, for the block."""
    added = {name: vars(model).pop(name) for name in (_VARIABLES, _TABLES)}
    try:
        yield
    finally:
        vars(model).update(added)


def detach(model: KerasModel) -> None:
    """Loads the job's contents into the tables, and undoes `attach`."""
    vars(model).pop(_VARIABLES, None)
    for table in vars(model).pop(_TABLES, ()):
        table.load()
