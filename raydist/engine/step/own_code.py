"""Takes over what a model's own step asks of TensorFlow and Keras, so that it runs as written."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm import gradients
from raydist.engine.compat import keras_compat, optimizer_compat, tf_compat
from raydist.engine.inputs.elements import leaves_of
from raydist.engine.model import inlining, joining, loss
from raydist.engine.model.loss import Microbatch
from raydist.engine.model.metrics import Source
from raydist.engine.model.resolved import ResolvedSpec, as_python
from raydist.engine.types import Function, Gradient, Metric, Nest, Optimizer, Tensor, Variable
from raydist.errors import ModelError

Site = tuple[str, Hashable, int]
"""Where a step hands over a number: what that is, who takes it, and how often they have before."""

GRADIENT = "the target of a gradient"
_current = threading.local()


class Call:
    """One call of a model's own step on some rows. A subclass says how those join the others.

    The step is written for one process, so each number that it hands over is a mean or a sum over
    the rows that it was given.
    """

    def __init__(self, microbatch: Microbatch) -> None:
        self.microbatch = dataclasses.replace(microbatch, as_mean=self._fed)
        self._counts: collections.Counter[tuple[str, Hashable]] = collections.Counter()
        self._results: dict[int, tuple[Tensor, Source]] = {}

    def is_sum(self, site: Site, value: Tensor) -> bool | None:
        """`None` if that isn't known."""
        raise NotImplementedError

    def all_reduce(self, site: Site, grads: list[Gradient], weight: Tensor) -> list[Gradient]:
        """The sum over all replicas of `weight` times each gradient."""
        raise NotImplementedError

    def merge(self, summed: list[Gradient], sources: list[object]) -> list[Gradient]:
        """As `Updater.merge`."""
        return summed

    def apply(self, optimizer: Optimizer, grads: list[Gradient], weights: list[Variable]) -> None:
        raise NotImplementedError

    def check_jacobian(self) -> None:
        """Is called for one by variables."""

    def run(
        self, step: Function, element: Nest
    ) -> tuple[dict[str, Tensor], dict[str, Source | None]]:
        """These rows' term of each result that is no metric's, and the source of every result."""
        self._has_open_rows = leaves_of(element)[0].shape[0] is None
        with _calling(self), loss.computing(self.microbatch):
            returned = as_python(step, eager=tf.executing_eagerly())(element)
        if not isinstance(returned, Mapping):
            raise ModelError(
                f"{step.__name__} must return a dict of results; got {returned!r:.80}."
            )
        terms, sources = {}, {}
        for name, value in _flat(returned):
            sources[name] = self._results[id(value)][1] if id(value) in self._results else None
            if sources[name] is None:
                mean = tf.reduce_mean(tf.cast(value := tf.convert_to_tensor(value), tf.float64))
                is_count = value.dtype.is_integer and not value.shape.rank
                terms[name] = (
                    self._as_mean(f"the result {name!r}", name, mean, is_count)
                    * self.microbatch.share
                )
        return terms, sources

    def gradient(self, compute: Function, target: Nest, sources: Nest) -> Nest:
        targets, given = tf.nest.flatten(target), tf.nest.flatten(sources)
        site = self._site(GRADIENT, tuple(_identity(source) for source in given))
        total = sum(tf.cast(tf.reduce_sum(each), tf.float64) for each in targets)
        if (is_sum := self.is_sum(site, total)) is None:
            is_sum = any(each.shape.rank for each in targets)
        weight = tf.constant(1, tf.float64) if is_sum else self.microbatch.share
        with joining.weighted(weight):
            flat = tf.nest.flatten(grads := compute())
        shared = [at for at, source in enumerate(given) if self._is_shared(source)]
        shaped = [gradients.with_static_shape(flat[at], given[at]) for at in shared]
        reduced = self.merge(self.all_reduce(site, shaped, weight), [given[at] for at in shared])
        summed = dict(zip(shared, reduced, strict=True))
        # A row's gradient stays here. That of a mean over these rows alone is too large.
        joined = [
            summed[at] if at in summed else gradients.scaled(g, weight) for at, g in enumerate(flat)
        ]
        return tf.nest.pack_sequence_as(grads, joined)

    def note_result(self, metric: Metric, result: Nest) -> None:
        for key, value in result.items() if isinstance(result, dict) else [(None, result)]:
            self._results[id(value)] = value, (metric, key)

    def _is_shared(self, source: Any) -> bool:
        """Whether it is the same on all replicas: a variable, or a tensor with no axis of rows."""
        is_variable = isinstance(source, keras.Variable | tf.Variable)
        return is_variable or (self._has_open_rows and source.shape.is_fully_defined())

    def _fed(self, metric: Any, value: Tensor) -> Tensor:
        return self._as_mean(
            f"what {metric.name!r} is fed",
            id(metric),
            tf.cast(value, tf.float64),
            isinstance(metric, keras.metrics.Sum),
        )

    def _as_mean(self, what: str, taker: Hashable, value: Tensor, seems_sum: bool) -> Tensor:
        """A number that was 0 in the trial is taken for what it seems."""
        if (is_sum := self.is_sum(self._site(what, taker), value)) is None:
            is_sum = seems_sum
        return tf.math.divide_no_nan(value, self.microbatch.share) if is_sum else value

    def _site(self, what: str, taker: Hashable) -> Site:
        self._counts[what, taker] += 1
        return what, taker, self._counts[what, taker]


@contextlib.contextmanager
def intercepting(resolved: ResolvedSpec) -> Iterator[None]:
    """Around all replicas' calls."""
    with (
        tf_compat.patched_gradients(_gradient, _jacobian),
        keras_compat.patched_methods(list(resolved.optimizers.values()), "apply", _apply),
        keras_compat.patched_methods(resolved.metrics(compiled=True), "result", _result),
        inlining.inlined(_call),
    ):
        yield


def _call() -> Call | None:
    return getattr(_current, "call", None)


@contextlib.contextmanager
def _calling(call: Call | None) -> Iterator[None]:
    before, _current.call = _call(), call
    try:
        yield
    finally:
        _current.call = before


def _passed_over(original: Function, /, *args: Any, **kwargs: Any) -> Nest:
    with _calling(None):
        return original(*args, **kwargs)


def _gradient(compute: Function, target: Nest, sources: Nest) -> Nest:
    call = _call()
    return _passed_over(call.gradient, compute, target, sources) if call else compute()


def _jacobian(
    original: Function, tape: object, target: Nest, sources: Nest, *args: Any, **options: Any
) -> Nest:
    call = _call()
    if call and any(map(_identity, tf.nest.flatten(sources))):
        call.check_jacobian()
    return _passed_over(original, tape, target, sources, *args, **options)


def _apply(
    optimizer: Optimizer,
    original: Function,
    grads: Sequence[Gradient],
    trainable_variables: Sequence[Variable] | None = None,
) -> None:
    if (call := _call()) is None:
        original(grads, trainable_variables)
    elif len(grads):
        weights = trainable_variables or optimizer_compat.optimized(optimizer)
        _passed_over(call.apply, optimizer, list(grads), list(weights))


def _result(metric: Metric, original: Function) -> Nest:
    result = original()
    if call := _call():
        call.note_result(metric, result)
    return result


def _identity(source: Any) -> Hashable:
    """The same for each replica's copy of a variable."""
    if isinstance(source, keras.Variable | tf.Variable):
        return source.name, tuple(source.shape)
    return None


def _flat(results: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in results.items():
        if isinstance(value, Mapping):
            yield from _flat(value)
        elif value is not None:
            yield name, value
