"""Measures a call's data and model by their shapes. It reads no row, and takes Keras 2 models too."""

import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from raydist.engine.compat import strategy_compat, tf_data_compat

_DEFAULT_BATCH_SIZE = 32


def batches_and_rows(x: Any, batch_size: int | None, steps: int | None) -> tuple[float, float]:
    """Returns the batches and the rows in one pass over Keras's data, or infinity if unknown."""
    if isinstance(x, tf.distribute.DistributedDataset):
        x = strategy_compat.undistributed(x) or x
    if (rows := _rows_of_arrays(x)) is not None:
        size = batch_size or (math.ceil(rows / steps) if steps else _DEFAULT_BATCH_SIZE)
        batches = min(math.ceil(rows / max(size, 1)), steps or math.inf)
        return batches, min(rows, batches * size)
    is_dataset = isinstance(x, tf.data.Dataset)
    own = tf_data_compat.batch_size(x) if is_dataset else getattr(x, "batch_size", None)
    size = own if isinstance(own, int) and own > 0 else _DEFAULT_BATCH_SIZE
    batches = steps or _length(x)
    return batches, batches * size


def _rows_of_arrays(x: Any) -> int | None:
    """Returns the length of the first array in a nest of them, or `None` for other data."""
    if isinstance(x, dict | list | tuple):
        first = next(iter(x.values() if isinstance(x, dict) else x), None)
        return len(x) if isinstance(first, int | float | str | None) else _rows_of_arrays(first)
    shape = getattr(x, "shape", None)
    return shape[0] if isinstance(shape, tuple | tf.TensorShape) and len(shape) else None


def _length(x: Any) -> float:
    try:
        return len(x)
    except (TypeError, NotImplementedError):
        return math.inf


def products_per_row(model: Any) -> float | None:
    """Estimates the multiplications that the model makes for one row, or `None` if it is unbuilt.

    A layer is taken to use each of its weights once for each position of its input.
    """
    if not model.built:
        return None
    return _products(model, 1, set())


def _products(layer: Any, positions: int, seen: set[int]) -> float:
    """Counts the multiplications of the weights that are not in `seen`, and adds them to it."""
    shape = next(_shapes_in(layer.get_build_config()), None)
    if shape and not hasattr(layer, "layers"):
        positions = math.prod(size or 1 for size in shape[1:-1])
    total = sum(_products(each, positions, seen) for each in getattr(layer, "layers", ()))
    weights = [each for each in layer.weights if id(each) not in seen]
    seen.update(map(id, weights))
    # A lookup reads only a few of its table's rows.
    if hasattr(layer, "embeddings_initializer"):
        return total
    return float(total + positions * sum(each.shape.num_elements() or 0 for each in weights))


def _shapes_in(config: Any) -> Iterator[Any]:
    """Yields the shapes of the inputs that a layer was built with."""
    if isinstance(config, dict):
        config = list(config.values())
    if isinstance(config, list | tuple):
        if config and all(isinstance(size, int | None) for size in config):
            yield config
        else:
            for each in config:
                yield from _shapes_in(each)
