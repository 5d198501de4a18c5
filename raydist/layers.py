"""Exports Keras layers for models too large for one worker. Using one loads TensorFlow."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raydist.engine.layers import ShardedEmbedding

__all__ = ["ShardedEmbedding"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from raydist.engine import layers

    return getattr(layers, name)
