"""The state that a step uses and that no attribute of its model leads to, as variables of the job."""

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


class Contents:
    """A mutable table, and a variable that holds its keys and values as bytes."""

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
            self._synced = _packed([_packed(keys), _packed(values)]).numpy()
            copies.set_total(self.variable, np.frombuffer(self._synced, np.uint8), 0)

    def load(self) -> None:
        """Copies the variable into the table, if it was assigned other bytes."""
        if (held := copies.of(self.variable, 0).numpy().tobytes()) != self._synced:
            keys, values = map(
                tf.io.parse_tensor, tf.io.parse_tensor(held, tf.string), self._dtypes
            )
            tf.raw_ops.LookupTableImportV2(
                table_handle=self.table.resource_handle, keys=keys, values=values
            )
            self._synced = held


def attach(model: KerasModel, handles: Sequence[Tensor]) -> None:
    """Has the model lead to what is behind a step's handles, such as a `tf.random.Generator`'s state.

    So that is saved, recovered and brought back as its other variables are.
    """
    roots = {"model": model, "seed_generator": keras_compat.existing_seed_generator()}
    stored = map(keras_compat.stored, reachable.find(roots).all_variables())
    known = {id(each.handle) for each in stored if each is not None}
    owners = resources.owners_of([each for each in handles if id(each) not in known])
    tables = [Contents(owner) for owner in owners if isinstance(owner, resources.MUTABLE)]
    variables = [owner for owner in owners if isinstance(owner, tf.Variable)]
    keras_compat.set_untracked(model, _VARIABLES, [*variables, *(x.variable for x in tables)])
    keras_compat.set_untracked(model, _TABLES, tables)


def tables_of(model: KerasModel) -> list[Contents]:
    return list(vars(model).get(_TABLES, ()))


def detach(model: KerasModel) -> None:
    """Leaves the tables with the job's contents, and the model as it was before `attach`."""
    vars(model).pop(_VARIABLES, None)
    for table in vars(model).pop(_TABLES, ()):
        table.load()


def _packed(values: Tensor) -> Tensor:
    return tf.io.serialize_tensor(values)
