"""Defines `ShardedEmbedding`. What it does on workers is in `sharding/tables.py`."""

from typing import Any

import keras

from raydist.engine.compat import keras_compat

_MARK = "_raydist_is_sharded"


class _ByMark(type):
    """Makes `isinstance` take a marked Keras `Embedding` for a `ShardedEmbedding`."""

    def __instancecheck__(cls, instance: object) -> bool:
        is_marked = cls is ShardedEmbedding and _MARK in getattr(instance, "__dict__", ())
        return is_marked or super().__instancecheck__(instance)


class ShardedEmbedding(keras.layers.Embedding, metaclass=_ByMark):  # type: ignore[misc]
    """Spreads the rows of Keras's `Embedding`, and their optimizer state, over the workers.

    It takes the same arguments, and gives the same results. A step exchanges only the ids and rows
    that it touches. In one process, and in whatever is saved or exported, it is Keras's own class.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not ShardedEmbedding:
            return super().__new__(cls, *args, **kwargs)
        # Keras saves a layer by its class, so a subclass would need raydist wherever it is loaded.
        layer = keras.layers.Embedding.__new__(keras.layers.Embedding, *args, **kwargs)
        keras_compat.set_untracked(layer, _MARK, True)
        layer.__init__(*args, **kwargs)
        return layer
