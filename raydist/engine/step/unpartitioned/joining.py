"""Joins a replica's rows to the others' where Keras takes them for the whole batch.

The patches last only while a `PerReplicaStep` is traced or run.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm import copies, gradients
from raydist.engine.comm.communicator import current, on_host, sizes_to_host
from raydist.engine.comm.peers import Peers, can_gather
from raydist.engine.compat import keras_compat, replica_compat, tf_compat
from raydist.engine.model import lookups
from raydist.engine.model.built import BuiltModel
from raydist.engine.sharding import tables
from raydist.engine.step.unpartitioned import noise
from raydist.engine.types import Function, Layer, Metric, Nest, Tensor, TfFunction
from raydist.errors import InputError

# Users can't put a `gather` into these layers, which blend each row with another.
_MIXERS = [getattr(keras.layers, name, None) for name in ("MixUp", "CutMix", "Mosaic")]
_current = threading.local()


class Joining:
    """One replica's way to the whole batch, during one step.

    Each public method stands in for a function of Keras or TensorFlow, which it gets first.

    Attributes:
        share: This replica's fraction of the global batch.
        active: If the replica may have only a stand-in row, whether it has real ones.
        real: If some of its rows may be a TPU's padding, which ones are not.
    """

    def __init__(
        self,
        built: BuiltModel,
        part: noise.RowRange,
        share: Tensor,
        rows: Tensor,
        active: Tensor | None,
        real: Tensor | None,
        notes: set[str],
    ) -> None:
        self._built = built
        self._part = part
        self._rows = rows
        self._notes = notes
        self.share = share
        self.active = active
        self.real = real
        self._peers = Peers(built.replicas.comm, active)
        self._graph = tf.compat.v1.get_default_graph()
        self._has_gathered = False
        self._terms: dict[int, Tensor] = {}

    def gather(self, tensor: Tensor) -> Tensor:
        self._has_gathered = True
        return self._peers.gather([tensor])[0]

    def loss(self, original: Function, loss: keras.Loss, /, *args: Any, **kwargs: Any) -> Tensor:
        """A loss that may couple rows is given all of them. Others are joined in `reduce`."""
        may_count_twice = self._has_gathered and loss.reduction == "sum"
        is_plain = _goes_by_rows(loss, (args, kwargs)) and not may_count_twice
        if is_plain or not self._can_join(f"the loss {loss.name!r}"):
            return original(loss, *args, **kwargs)
        self._refuse_padding(f"the loss {loss.name!r}")
        return self._own_share(*self._on_whole(original, loss, *args, **kwargs))

    def reduce(
        self,
        original: Function,
        values: Tensor,
        sample_weight: Tensor = None,
        mask: Tensor = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: str | None = None,
    ) -> Tensor:
        """Returns this replica's term of a loss, whose divisor is that of the whole batch."""
        values = tf.convert_to_tensor(values)
        if self.real is not None and values.shape.rank and reduction not in (None, "none"):
            if self._is_whole_on_tpu(values):
                self._refuse_padding("a loss of gathered rows")
            mask = self._without_padding(mask, values.shape)
        with joined(None):
            value = original(values, sample_weight, mask, reduction, dtype)
        if value.shape.rank or (reduction == "sum" and values.shape.rank):
            return value
        counted = mask if values.shape.rank else None
        if reduction == "mean_with_sample_weight" and values.shape.rank:
            counted = replica_compat.apply_mask(sample_weight, mask, value.dtype, reduction)
        if counted is None or not self._can_join("a loss with a mask or weights in its divisor"):
            return self._own_share(value, True)
        own = tf.stop_gradient(tf.reduce_sum(tf.cast(counted, self._peers.exact_dtype)))
        return self._term(value, tf.math.divide_no_nan(own, self._peers.sum(own)))

    def mean_loss(self, losses: Tensor, counts: Tensor | None) -> Tensor:
        """Returns this replica's term of the mean of what a `loss_fn` has returned."""
        if self.real is not None:
            losses, counts = (
                x if x is None else gradients.zero_unless(self._without_padding(None, x.shape), x)
                for x in (losses, counts)
            )
        if counts is None:
            rows = tf.cast(self._part.rows, losses.dtype)
            return tf.reduce_mean(losses) * rows / tf.cast(self._rows, losses.dtype)
        count = tf.stop_gradient(tf.reduce_sum(tf.cast(counts, self._peers.exact_dtype)))
        divisor = tf.cast(self._peers.sum(count), losses.dtype)
        return tf.math.divide_no_nan(tf.reduce_sum(losses), divisor)

    def scale(self, value: Tensor) -> Tensor:
        return value * tf.cast(self.share, value.dtype)

    def unscale(self, value: Tensor) -> Tensor:
        return tf.math.divide_no_nan(value, tf.cast(self.share, value.dtype))

    def metric(self, update: Function, metric: Metric, /, *args: Any, **kwargs: Any) -> object:
        """A metric that may need all rows is given them, and only the first replica keeps its sums."""
        if type(metric).update_state is keras.metrics.Mean.update_state:
            args = self._for_mean(*args, **kwargs)
            kwargs = {}
        is_local = _goes_by_rows(metric, (args, kwargs)) and not self._has_gathered
        is_local |= isinstance(metric, keras.metrics.Mean | keras.metrics.Sum) and not any(
            map(can_gather, tf.nest.flatten((args, kwargs)))
        )
        if is_local or not self._can_join(f"the metric {metric.name!r}"):
            with undone_unless(self.active, metric.variables), joined(None):
                return update(*args, **kwargs)
        with undone_unless(
            current.id == 0, [v for v in metric.variables if v.aggregation == "sum"]
        ):
            return self._on_whole(update, *args, **kwargs)[0]

    def moments(self, original: Function, norm: Layer, inputs: Tensor, mask: Tensor) -> Nest:
        """Returns batch norm's mean and variance over all replicas, from one all-reduce."""
        built = self._built
        if self.real is not None:
            mask = self._without_padding(mask, inputs.shape[:-1])
        is_asked = norm.synchronized or built.config.batch_norm == "global"
        fix = ', or if all workers always go the same way, give Config(batch_norm="global")'
        is_local = (built.config.batch_norm or built.factory.batch_norm) == "local"
        if not (is_asked or (not is_local and self._can_join(f"batch norm {norm.name!r}", fix))):
            return original(norm, inputs, mask)
        axes = [at for at in range(inputs.shape.rank) if at != norm.axis % inputs.shape.rank]
        counted = tf.ones_like(inputs)
        if mask is not None:
            counted *= tf.cast(tf.cast(mask, tf.bool), inputs.dtype)[..., None]
        count, total = (tf.reduce_sum(x, axes, keepdims=True) for x in (counted, inputs * counted))
        centre = tf.stop_gradient(tf.math.divide_no_nan(total, count))
        spread = tf.reduce_sum(tf.square(inputs - centre) * counted, axes)
        # Raw moments cancel badly, so they are made only from these few local ones, in float64.
        count, total, centre, spread = (
            tf.cast(tf.reshape(each, [inputs.shape[norm.axis]]), self._peers.exact_dtype)
            for each in (count, total, centre, spread)
        )
        squares = spread + centre * (2 * total - count * centre)
        count, total, squares = tf.split(self._peers.sum(tf.concat([count, total, squares], 0)), 3)
        mean, square = (tf.math.divide_no_nan(each, count) for each in (total, squares))
        return tf.cast(mean, inputs.dtype), tf.cast(tf.nn.relu(square - mean * mean), inputs.dtype)

    def add_loss(self, original: Function, layer: Layer, /, *args: Any, **kwargs: Any) -> None:
        if layer.activity_regularizer is None and not self._has_gathered:
            self._notes.add(
                f"the step runs on each replica, so the loss that {layer.name!r} adds is that of "
                "the replica's rows. If it is no mean over rows, compute it from raydist.gather(...)"
            )
        original(layer, *args, **kwargs)

    def look_up(self, original: Function, layer: Layer, inputs: Tensor) -> Tensor:
        if tables.of(layer):
            return original(layer, inputs)
        return lookups.gather_rows(original, layer, inputs)

    def mix(self, call: Function, layer: Layer, data: Nest, training: bool = True) -> Nest:
        if not (training and self._can_join(f"the layer {layer.name!r}")):
            return call(data, training=training)
        self._refuse_padding(f"the layer {layer.name!r}")
        mixed, was_cut = self._on_whole(call, data, training=True)
        return tf.nest.map_structure(lambda each: self._own_share(each, was_cut), mixed)

    def shaped_draw(self, /, *args: Any, **kwargs: Any) -> Tensor:
        with joined(None):  # One of these ops may call another.
            return noise.shaped(self._part, *args, **kwargs)

    def categorical_draw(self, /, *args: Any, **kwargs: Any) -> Tensor:
        return noise.categorical(self._part, *args, **kwargs)

    def stateful_draw(self, original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        self._notes.add(
            f"the step runs on each replica and draws from tf.random ({original.__name__}). Its "
            "numbers are not those of one process, and differ after a resume. Use keras.random, "
            "with a keras.random.SeedGenerator"
        )
        return original(*args, **kwargs)

    def inline(self, original: Function, function: TfFunction, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a user's `tf.function` as plain code. It would else keep another step's trace."""
        fn = function.python_function
        package = str(getattr(fn, "__module__", "")).partition(".")[0]
        if package in ("tensorflow", "keras", "raydist"):
            return original(function, *args, **kwargs)
        return (fn if tf.executing_eagerly() else tf_compat.with_autograph(fn))(*args, **kwargs)

    def _for_mean(self, values: Tensor, sample_weight: Tensor = None) -> tuple[Tensor, Tensor]:
        """One number stands for this replica's rows, unless it is a loss's term of the whole's."""
        if tf.convert_to_tensor(values).shape.rank:
            return values, sample_weight
        values = self.unscale(values) if id(values) in self._terms else values
        return values, self.share if sample_weight is None else sample_weight

    def _on_whole(self, fn: Function, /, *args: Any, **kwargs: Any) -> tuple[Nest, Tensor]:
        """Calls `fn` with all replicas' rows. Also returns whether they had different ones."""
        leaves = tf.nest.flatten((args, kwargs))
        found = [leaf for leaf in leaves if self._may_have_rows(leaf)]
        masks = list(map(keras_compat.get_mask, found))
        own = list({id(each): each for each in (*found, *masks) if each is not None}.values())
        gathered, is_cut = self._gather_once(own)
        whole = dict(zip(map(id, own), gathered, strict=True))
        for leaf, mask in zip(found, masks, strict=True):
            keras_compat.set_mask(whole[id(leaf)], whole.get(id(mask)))
        leaves = [whole.get(id(leaf), leaf) for leaf in leaves]
        args, kwargs = tf.nest.pack_sequence_as((args, kwargs), leaves)
        with joined(None):
            return fn(*args, **kwargs), is_cut

    def _gather_once(self, own: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Tensors that all replicas have alike, such as gathered ones, are whole already."""
        if all(map(self._is_whole_on_tpu, own)):
            return own, False
        gathered = self._peers.gather(own)
        if self._built.replicas.comm.fixed_shapes or not self._has_gathered:
            return gathered, True
        is_whole = sizes_to_host(tf.reduce_all(list(map(self._is_repeated, own, gathered))))
        sizes = [(tf.shape(x)[0], tf.shape(y)[0]) for x, y in zip(gathered, own, strict=True)]
        with on_host():
            is_cut = tf.equal(is_whole, 0)
            lengths = [tf.where(is_cut, *each) for each in sizes]
        return [x[:n] for x, n in zip(gathered, lengths, strict=True)], is_cut

    def _is_whole_on_tpu(self, value: Tensor) -> bool:
        """No shape may depend on values there, so the step's own `gather` has to tell."""
        is_fixed = self._built.replicas.comm.fixed_shapes
        return is_fixed and self._has_gathered and value.shape[0] == self._part.total

    def _may_have_rows(self, value: Any) -> bool:
        """While the number of rows is open, a tensor with a known first size has none."""
        is_open = tf.is_symbolic_tensor(self._part.rows)
        return can_gather(value) and not (is_open and value.shape[0] is not None)

    def _is_repeated(self, own: Tensor, gathered: Tensor) -> Tensor:
        """Returns whether all replicas had this tensor, up to rounding, and not as their own rows."""
        mine, all_ = (tf.cast(tf.reshape(x, [-1]), tf.float32) for x in (own, gathered))
        length = tf.maximum(tf.size(mine), 1)
        repeated = tf.gather(tf.pad(mine, [[0, 1]]), tf.range(tf.size(all_)) % length)
        is_close = tf.reduce_all(tf.abs(all_ - repeated) <= 1e-5 * tf.reduce_max(tf.abs(all_)))
        return is_close & (tf.size(all_) % length == 0) & (tf.shape(own)[0] != self._part.rows)

    def _own_share(self, value: Tensor, was_cut: Tensor) -> Tensor:
        """Returns this replica's term, or its rows, of what all have computed alike."""
        if not value.shape.rank:
            return self._term(value, self.share)
        first_row, rows, total, _ = self._part
        size = tf.shape(value)[0]
        with on_host():
            start, count = (size // total * each for each in (first_row, rows))
            start = tf.where(was_cut, start, 0)
            count = tf.where(was_cut, count, size)
        return tf.gather(value, start + tf.range(count))

    def _term(self, value: Tensor, factor: Tensor) -> Tensor:
        term = value * tf.cast(factor, value.dtype)
        self._terms[id(term)] = term
        return term

    def _without_padding(self, mask: Tensor | None, shape: tf.TensorShape) -> Tensor:
        real = tf.repeat(self.real, shape[0] // self._part.rows)
        real = tf.broadcast_to(tf.reshape(real, [-1] + [1] * (shape.rank - 1)), shape)
        return real if mask is None else real & tf.cast(tf.reshape(mask, shape), tf.bool)

    def _refuse_padding(self, what: str) -> None:
        if self.real is not None:
            raise InputError(
                "On a TPU a batch that is short, or that the cores don't divide, is padded. In a "
                f"step that asks for the replica context, that would change {what}. Use "
                "drop_remainder=True, and a batch_size that is a multiple of the number of cores."
            )

    def _can_join(self, what: str, other_fix: str = "") -> bool:
        """A collective in a branch that some workers don't take would wait for ever."""
        if is_nested := tf.compat.v1.get_default_graph() is not self._graph:
            self._notes.add(
                f"the step runs on each replica, and {what} is inside an `if` or a loop on tensors, "
                f"so it sees only the replica's rows. Move it out{other_fix}"
            )
        return not is_nested


def metrics_of(built: BuiltModel) -> list[Metric]:
    return built.resolved.metrics(compiled=False)


def _goes_by_rows(owner: keras.Loss | Metric, arguments: Nest) -> bool:
    """Returns whether a loss or a metric is known to score each row by itself.

    That is so for Keras's own, unless they reduce over the axis of rows, or compare rows in pairs.
    """
    fn = keras_compat.wrapped_function(owner)
    modules = [getattr(code, "__module__", "") for code in (type(owner), fn or type(owner))]
    if not all(module.startswith("keras.") for module in modules):
        return False
    if fn is None:
        return isinstance(owner, keras.Metric)
    ranks = [leaf.shape.rank for leaf in tf.nest.flatten(arguments) if can_gather(leaf)]
    has_other_axis = max(ranks, default=0) > 1 and getattr(owner, "axis", -1) == -1
    return has_other_axis and fn is not keras.losses.circle


def current_joining() -> Joining | None:
    return getattr(_current, "joining", None)


@contextlib.contextmanager
def joined(joining: Joining | None) -> Iterator[None]:
    """With `None`, the rows in here are the whole batch."""
    before = current_joining()
    _current.joining = joining
    try:
        yield
    finally:
        _current.joining = before


@contextlib.contextmanager
def undone_unless(keep: Tensor | None, variables: list[Any]) -> Iterator[None]:
    """Undoes this replica's writes to the variables, unless `keep` is true or `None`."""
    variables = [] if keep is None else variables
    before = copies.read(variables)
    yield
    copies.restore_unless(keep, variables, before)


@contextlib.contextmanager
def intercepting(built: BuiltModel) -> Iterator[None]:
    """Patches Keras and TensorFlow around all replicas' code. Each then says what it has `joined`."""

    def of_class(method: Function) -> Function:
        def call(original: Function, /, *args: Any, **kwargs: Any) -> Nest:
            if joining := current_joining():
                return method(joining, original, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    def of_instance(method: Function) -> Function:
        def call(owner: object, original: Function, /, *args: Any, **kwargs: Any) -> Nest:
            if joining := current_joining():
                return method(joining, original, owner, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    def scaling(method: Function, _: Function, value: Tensor) -> Tensor:
        return method(joining, value) if (joining := current_joining()) else value

    scalings = (functools.partial(scaling, each) for each in (Joining.scale, Joining.unscale))
    layers = Joining.moments, Joining.add_loss, Joining.look_up
    draws = Joining.shaped_draw, Joining.categorical_draw, Joining.stateful_draw
    mixers = [layer for layer in built.resolved.layers if type(layer) in _MIXERS]
    with (
        replica_compat.patched_losses(of_class(Joining.loss), of_class(Joining.reduce), *scalings),
        replica_compat.patched_layers(*map(of_class, layers)),
        replica_compat.patched_draws(*map(of_class, draws)),
        replica_compat.patched_function_calls(of_class(Joining.inline)),
        keras_compat.patched_methods(
            metrics_of(built), "update_state", of_instance(Joining.metric)
        ),
        keras_compat.patched_methods(mixers, "call", of_instance(Joining.mix)),
    ):
        yield
