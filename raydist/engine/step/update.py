"""Where gradients are all-reduced, and then applied exactly as Keras does in one process."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from raydist.engine.comm import copies, gradients
from raydist.engine.comm.communicator import current, on_host
from raydist.engine.compat import optimizer_compat
from raydist.engine.model.built import BuiltModel
from raydist.engine.step import kernels
from raydist.engine.types import Gradient, Optimizer, Tensor, Variable


class Updater:
    """The second half of every training step, on each replica: `update`, or its parts one by one.

    An optimizer is shown plain variables, so it clips, checks and applies, and never reduces.
    What is noted here goes into variables, since a step may call it inside an `if`.
    """

    def __init__(self, built: BuiltModel) -> None:
        self.built = built
        replicas = built.replicas
        self._comm = comm = replicas.comm
        # The ring times itself, and TensorFlow's deterministic mode has no clock.
        self._timed = comm.size > replicas.local and not (comm.ring or built.config.deterministic)
        with replicas.scope():
            self._nonfinite = tf.Variable(0.0, trainable=False)
        with tf.device("CPU:0"):
            self._waited = tf.Variable(0, dtype=tf.float64, trainable=False)

    @property
    def waited(self) -> float:
        """The seconds that this worker has spent in all-reduces, or in waiting for others to."""
        return self._comm.ring.seconds if self._comm.ring else float(self._waited)

    def update(
        self,
        optimizer: Optimizer,
        grads: Sequence[Gradient],
        weights: Sequence[Variable],
        others: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Sums and applies the gradients. Returns the sums of `others`, which travel with them."""
        own = {}
        if sharded := self.built.sharded.get(id(optimizer)):
            with self._timing(grads) as results:
                own = sharded.reduce_scatter(grads, weights, self.built.config.gradient_dtype)
                results += own.values()
        rest = [None if id(w) in own else g for g, w in zip(grads, weights, strict=True)]
        summed = self.all_reduce([*rest, *others])
        with self._comm.after(_dense([*own.values(), *summed])):
            own = {key: tf.identity(part) for key, part in own.items()}
        if grads:
            self.apply(optimizer, summed[: len(grads)], weights, own)
        return summed[len(grads) :]

    def all_reduce(self, grads: Sequence[Gradient]) -> list[Gradient]:
        """Sums gradients over all replicas of all workers."""
        with self._timing(grads) as summed:
            dtype = self.built.config.gradient_dtype
            summed += gradients.all_reduce(self._comm, grads, dtype)
        return summed

    @contextlib.contextmanager
    def _timing(self, grads: Sequence[Gradient]) -> Iterator[list[Gradient]]:
        """From when these are ready, until what is put into the list is."""
        is_timed = self._timed and not current.index and _dense(grads)
        started = _time_after(grads) if is_timed else None
        results = list[Gradient]()
        yield results
        if started is not None and _dense(results):
            with on_host():
                self._waited.assign_add(_time_after(results) - started, read_value=False)

    def apply(
        self,
        optimizer: Optimizer,
        summed: Sequence[Gradient],
        weights: Sequence[Variable],
        own: Mapping[int, Tensor] | None = None,
    ) -> None:
        """`own` has the gradients of which this replica has only its part, by their weights' ids."""
        if not (sharded := self.built.sharded.get(id(optimizer))):
            return self._apply(optimizer, summed, weights, contextlib.nullcontext)
        parts = [
            own[id(weight)] if own and id(weight) in own else sharded.own_part(gradient, weight)
            for gradient, weight in zip(summed, weights, strict=True)
        ]
        totals = sharded.totals(parts, weights, _are_finite)
        with sharded.updating(parts, weights, totals):
            stand_ins = list(map(sharded.stand_in, weights))
            return self._apply(optimizer, parts, stand_ins, lambda: sharded.shown(totals, weights))

    def _apply(
        self,
        optimizer: Optimizer,
        summed: Sequence[Gradient],
        weights: Sequence[Variable],
        context: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        shown = [v if isinstance(v, keras.Variable) else copies.of(v) for v in weights]
        on_tpu = self._comm.fixed_shapes
        on_cpu = not on_tpu and self.built.replicas.on_host
        compiles = (
            not (tf.executing_eagerly() or on_tpu)
            and _suits_xla(optimizer, summed, weights)
            and not (on_cpu and kernels.do_all_of(optimizer))
        )
        has_kernels = on_cpu and not compiles and kernels.exist_for(optimizer)

        def apply(summed: Sequence[Gradient]) -> Tensor:
            with (
                copies.alone(self.built.all_variables),
                kernels.used_by(optimizer) if has_kernels else contextlib.nullcontext(),
                context(),
            ):
                optimizer_compat.leave_strategy(optimizer)
                is_bad = is_spoilt(optimizer, summed)
                optimizer.apply(summed, shown)
            return is_bad

        if compiles:
            apply = tf.function(apply, jit_compile=True, autograph=False)
        self.count_nonfinite(apply(list(summed)))

    def count_nonfinite(self, is_bad: Tensor) -> None:
        """Takes what `is_spoilt` returns."""
        copies.of(self._nonfinite).assign_add(is_bad, read_value=False)

    def take_nonfinite(self) -> Tensor:
        """How many updates had a gradient that is not finite, since this was last asked."""
        counter = copies.of(self._nonfinite)
        count = counter.read_value()
        counter.assign(0.0, read_value=False)
        return tf.cast(count, tf.float64)


def is_spoilt(optimizer: Optimizer, summed: Sequence[Gradient]) -> Tensor:
    """Returns 1.0 if a gradient is not finite, and else 0.0."""
    is_bad = ~_are_finite(summed)
    # An overflow is part of loss scaling, until there is no scale left to lower.
    if optimizer_compat.scales_loss(optimizer):
        is_bad &= optimizer.dynamic_scale <= 1
    return tf.cast(is_bad, tf.float32)


def _dense(values: Sequence[Gradient]) -> list[Tensor]:
    return [x.values if isinstance(x, tf.IndexedSlices) else x for x in values if x is not None]


def _time_after(values: Sequence[Gradient]) -> Tensor:
    with tf.control_dependencies(_dense(values)), tf.device("CPU:0"):
        return tf.timestamp()


def _are_finite(values: Sequence[Gradient]) -> Tensor:
    """One NaN or infinity spoils a sum, which is the cheapest pass over the values."""
    wide = (x if x.dtype.size >= 4 else tf.cast(x, tf.float32) for x in _dense(values))
    sums = list(map(tf.reduce_sum, wide))
    return tf.reduce_all(list(map(tf.math.is_finite, sums)) or [True])


def _suits_xla(
    optimizer: Optimizer, summed: Sequence[Gradient], weights: Sequence[Variable]
) -> bool:
    """XLA fuses an update's many passes over memory into one, but it can't compile all code.

    So it gets Keras's own classes alone, and no sparse gradient, whose size would vary.
    """
    is_keras = optimizer_compat.is_kerases_own(optimizer, weights)
    return is_keras and not any(isinstance(grad, tf.IndexedSlices) for grad in summed)
