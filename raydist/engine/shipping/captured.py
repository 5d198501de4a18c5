"""Adds to a job the state that its step uses, but that no attribute of its model leads to."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.model import reachable
from raydist.engine.shipping import resources
from raydist.engine.types import KerasModel, Tensor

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
            copies.set_total(self.variable, np.frombuffer(self._synced, np.uint8), 0)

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
    owners = resources.owners_of([each for each in handles if id(each) not in known])
    tables = [TableVariable(owner) for owner in owners if isinstance(owner, resources.MUTABLE)]
    variables = [owner for owner in owners if isinstance(owner, tf.Variable)]
    keras_compat.set_untracked(model, _VARIABLES, [*variables, *(x.variable for x in tables)])
    keras_compat.set_untracked(model, _TABLES, tables)


def tables_of(model: KerasModel) -> list[TableVariable]:
    """Returns the mutable tables that `attach` has found."""
    return list(vars(model).get(_TABLES, ()))


def detach(model: KerasModel) -> None:
    """Loads the job's contents into the tables, and undoes `attach`."""
    vars(model).pop(_VARIABLES, None)
    for table in vars(model).pop(_TABLES, ()):
        table.load()
