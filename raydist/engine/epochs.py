"""Builds an `input_fn`'s dataset as it would be in some epoch of one process.

One process calls the function once, and the dataset's state moves on with each pass. That state
can't be stored, so here the function is called anew for each epoch, always with the same seeds,
and only what a new pass would change is then derived from the epoch.
"""

import contextlib
import inspect
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.engine import generators, keras_private, tf_private
from raydist.errors import ConfigError, InputError
from raydist.messages import InputFn

_MAX_SEED = 2**31 - 1
_ROWS_COMPARED = 256


class Epochs:
    """Ask for epoch 0 first: it shows which draws a `cache` would keep.

    Attributes:
        is_unsteady: Whether a call has given other source rows than the call before.
    """

    def __init__(self, source: InputFn) -> None:
        self._source = source
        # A generator from outside the function would move on with each call.
        outside = generators.held_by([source.fn, source.params])
        self._outside = [(each, generators.get_state(each)) for each in outside]
        self._cached: set[int] = set()
        self._checksums: dict[int, int] = {}
        self.is_unsteady = False

    def dataset(self, epoch: int, context: Any) -> Any:
        source = self._source
        if epoch == source.reseeded_epoch:
            seed = _seed_of(source.seed, epoch)
            with generators.seeded(seed), tf_private.seeded(seed), tf.device("CPU:0"):
                return _call(source.fn, source.params, context)
        first, own = _seed_of(source.seed, 0), _seed_of(source.seed, epoch)
        with (
            self._rewinding(),
            generators.seeded(first),
            generators.seeded_entropy(first),
            keras_private.fresh_globals(),
            keras_private.using_global_seed_generator(None),
            tf_private.seeded(first),
            tf_private.choosing_seeds(self._chooser(first, own), (first, own)) as made,
            tf.device("CPU:0"),
        ):
            dataset = _call(source.fn, source.params, context)
        cached = {id(each) for each in tf_private.cached_stages(made)}
        self._cached = {at for at, each in enumerate(made) if id(each) in cached}
        for stage in made:
            if id(stage) not in cached:
                _move_on(stage, own if epoch else 0)
        checksum = _checksum(made)
        self.is_unsteady |= self._checksums.get(context.input_pipeline_id, checksum) != checksum
        self._checksums[context.input_pipeline_id] = checksum
        return dataset

    def _chooser(self, first: int, own: int) -> Callable[[tf_private.Draw], tuple[Any, Any]]:
        op_seeds, global_seed = random.Random(own), self._source.global_seed

        def choose(draw: tf_private.Draw) -> tuple[Any, Any]:
            outer, inner = draw.seeds
            is_seeded_inside = tf_private.global_seed() != first
            # An op in a function starts again with each pass, so any seed of the user's fixes it.
            is_unseeded = not (draw.has_seed or is_seeded_inside)
            varies = is_unseeded if draw.in_function else draw.reshuffles
            fresh = (
                inner if draw.has_seed or tf.inside_function() else op_seeds.randint(0, _MAX_SEED)
            )
            if varies and draw.stage not in self._cached:
                return own, fresh
            if draw.has_seed and not is_seeded_inside and global_seed is not None:
                # TensorFlow takes two zeros for no seed at all.
                return global_seed, inner if global_seed or tf.is_tensor(
                    inner
                ) else inner or _MAX_SEED
            return outer, inner

        return choose

    @contextlib.contextmanager
    def _rewinding(self) -> Iterator[None]:
        def rewind() -> None:
            for generator, state in self._outside:
                generators.set_state(generator, state)

        rewind()
        try:
            yield
        finally:
            rewind()


def _seed_of(seed: int, epoch: int) -> int:
    return int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0] >> 1)


def _move_on(stage: Any, key: int) -> None:
    """Gives the generators that a stage draws from while it runs a stream for this epoch."""
    variables, functions = tf_private.used_by(stage)
    for state in variables:
        is_kerass, is_tfs = (name in state.name for name in ("seed_generator_state", "StateVar"))
        if is_kerass or (is_tfs and key):
            # The other words hold the user's seed, by which two layers may be meant to agree.
            state[1].assign(key)
    for generator in generators.held_by(functions) if key else ():
        generators.branch(generator, key)


def _checksum(stages: list[Any]) -> int:
    total = 0
    for tensor in (each for stage in stages for each in tf_private.source_tensors(stage)):
        if tensor.shape.rank and tensor.dtype not in (tf.variant, tf.resource):
            total = zlib.crc32(tf.io.serialize_tensor(tensor[:_ROWS_COMPARED]).numpy(), total)
    return total


def _call(input_fn: Callable[..., Any], params: Any, context: Any) -> Any:
    signature = inspect.signature(input_fn)
    given = {"context": context} | ({} if params is None else {"params": params})
    passed = {name: value for name, value in given.items() if name in signature.parameters}
    try:
        signature.bind(**passed)
    except TypeError as error:
        raise ConfigError(
            f"The input_fn can't be called: {error}. It may take `context`, and `params` if the "
            "Trainer was given them."
        ) from None
    dataset = input_fn(**passed)
    if not isinstance(dataset, tf.data.Dataset):
        raise InputError(
            f"The input_fn must return one tf.data.Dataset, this worker's pipeline; got a "
            f"{type(dataset).__name__}. raydist distributes it."
        )
    return dataset
