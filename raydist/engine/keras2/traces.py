"""Keeps track of the traces that Keras 2 would make of a model's steps, which decide its draws.

Each new trace starts the seeded ops of `tf.random` again, and takes the next seed of each layer that
was given one, such as `Dropout(seed=1)`. raydist traces more often, which must change neither.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from raydist.engine.compat import keras2_compat
from raydist.engine.compat.keras2_compat import Keras2Object
from raydist.engine.types import Function, Nest


class Keras2Trace:
    """Stands for one trace that Keras 2 would make, with the seeds that the layers have in it.

    Attributes:
        accepts: The type of the iterators that it takes, or `None` if that is not known.
    """

    def __init__(self, accepts: tf.data.IteratorSpec | None = None) -> None:
        self.accepts = accepts
        self._seeds: dict[int, int] | None = None

    @contextlib.contextmanager
    def tracing(self, model: Keras2Object) -> Iterator[None]:
        """Wraps each of raydist's traces that take the place of this one."""
        if self._seeds is not None:
            with keeping_seeds(model):
                _assign(model, self._seeds)
                yield
            return
        before = _seeds(model)
        made = []

        def create(create_next: Function, **options: Any) -> tf.Variable:
            made.append(options.get("name"))
            return create_next(**options)

        with tf.variable_creator_scope(create):
            yield
        after = _seeds(model)
        # TensorFlow traces a function again if that has made variables, and runs the second trace.
        self._seeds = after if made else before
        if made:
            _assign(model, {key: 2 * seed - before.get(key, seed) for key, seed in after.items()})


class Keras2Traces:
    """Holds the newest trace of each function that Keras 2 has made for a model's steps."""

    def __init__(self) -> None:
        self._newest = weakref.WeakKeyDictionary[Function, Keras2Trace]()
        self._given: dict[str, tf.data.IteratorSpec] = {}

    def note_data(self, step: str, element_spec: Nest) -> None:
        """Notes the type of the batches that a step now gets."""
        self._given[step] = tf.data.IteratorSpec(element_spec)

    def of(self, model: Keras2Object, step: str) -> Keras2Trace:
        """Returns the trace with which Keras 2 would take this step now."""
        with tf.init_scope():
            function = getattr(model, f"make_{step}_function")()
        given = self._given.get(step)
        trace = self._newest.setdefault(function, Keras2Trace(given))
        if given and trace.accepts and not given.is_subtype_of(trace.accepts):
            trace = Keras2Trace(given.most_specific_common_supertype([trace.accepts]) or given)
            self._newest[function] = trace
        return trace


@contextlib.contextmanager
def keeping_seeds(model: Keras2Object) -> Iterator[None]:
    """Puts the layers' seeds back after the block."""
    before = _seeds(model)
    try:
        yield
    finally:
        _assign(model, before)


def _seeds(model: Keras2Object) -> dict[int, int]:
    generators = keras2_compat.seeded_generators(model)
    return {id(each): keras2_compat.next_seed(each) for each in generators}


def _assign(model: Keras2Object, seeds: dict[int, int]) -> None:
    for generator in keras2_compat.seeded_generators(model):
        if id(generator) in seeds:
            keras2_compat.set_next_seed(generator, seeds[id(generator)])
