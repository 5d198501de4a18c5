"""Makes losses, metrics, batch norm and noise act on the global batch, in a step on each replica.

Keras would take a replica's rows for the whole batch. The patches last only while a
`PerReplicaStep` is traced or run.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm import copies, gradients
from raydist.engine.comm.communicator import current, on_host, sizes_to_host
from raydist.engine.comm.sums import BatchCollectives, can_gather
from raydist.engine.compat import keras_compat, replica_compat, tf_compat, trace_compat
from raydist.engine.model import layer_calls
from raydist.engine.model.built import BuiltModel
from raydist.engine.sharding import tables
from raydist.engine.step import calls
from raydist.engine.step.unpartitioned import noise
from raydist.engine.types import Function, Layer, Metric, Nest, Tensor, TfFunction
from raydist.errors import InputError

# Users can't put a `gather` into these layers, which blend each row with another.
_MIXERS = [getattr(keras.layers, name, None) for name in ("MixUp", "CutMix", "Mosaic")]


class GlobalBatchOps:
    """Implements one replica's batch-wide operations, during one step.

    Most public methods replace a function of Keras or TensorFlow, and take the original first.

    Attributes:
        share: This replica's fraction of the global batch.
        active: Whether the replica has real rows, or `None` if it is sure to.
        real: A mask of the rows that aren't a TPU's padding, or `None` if there is no such padding.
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
        self._peers = BatchCollectives(built.replicas.comm, active)
        self._graph = tf.compat.v1.get_default_graph()
        self._has_gathered = False
        self._terms: dict[int, Tensor] = {}

    def gather(self, tensor: Tensor) -> Tensor:
        """Implements `raydist.gather`."""
        self._has_gathered = True
        return self._peers.gather([tensor])[0]

    def loss(self, original: Function, loss: keras.Loss, /, *args: Any, **kwargs: Any) -> Tensor:
        """Replaces `Loss.__call__`. A loss that may couple rows is given all replicas' rows.

        Any other loss is computed on this replica's rows, and `reduce` corrects its divisor.
        """
        may_count_twice = self._has_gathered and loss.reduction == "sum"
        is_plain = _goes_by_rows(loss, (args, kwargs)) and not may_count_twice
        if is_plain or not self._can_communicate(f"the loss {loss.name!r}"):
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
        with calls.handling(batch_ops=None):
            value = original(values, sample_weight, mask, reduction, dtype)
        if value.shape.rank or (reduction == "sum" and values.shape.rank):
            return value
        counted = mask if values.shape.rank else None
        if reduction == "mean_with_sample_weight" and values.shape.rank:
            counted = keras_compat.apply_mask(sample_weight, mask, value.dtype, reduction)
        if counted is None or not self._can_communicate(
            "a loss with a mask or weights in its divisor"
        ):
            return self._own_share(value, True)
        own = tf.stop_gradient(tf.reduce_sum(tf.cast(counted, self._peers.exact_dtype)))
        return self._term(value, tf.math.divide_no_nan(own, self._peers.sum(own)))

    def mean_loss(self, losses: Tensor, counts: Tensor | None) -> Tensor:
        """Returns this replica's term of the mean of what a `loss_fn` has returned."""
        if self.real is not None:
            losses = gradients.zero_unless(self._without_padding(None, losses.shape), losses)
            if counts is not None:
                counts = gradients.zero_unless(self._without_padding(None, counts.shape), counts)
        if counts is None:
            rows = tf.cast(self._part.rows, losses.dtype)
            return tf.reduce_mean(losses) * rows / tf.cast(self._rows, losses.dtype)
        count = tf.stop_gradient(tf.reduce_sum(tf.cast(counts, self._peers.exact_dtype)))
        divisor = tf.cast(self._peers.sum(count), losses.dtype)
        return tf.math.divide_no_nan(tf.reduce_sum(losses), divisor)

    def scale(self, value: Tensor) -> Tensor:
        """Weighs a mean over this replica's rows by its share. Keras would use 1 / replicas."""
        return value * tf.cast(self.share, value.dtype)

    def unscale(self, value: Tensor) -> Tensor:
        """Undoes `scale`."""
        return tf.math.divide_no_nan(value, tf.cast(self.share, value.dtype))

    def metric(self, update: Function, metric: Metric, /, *args: Any, **kwargs: Any) -> object:
        """Replaces a metric's `update_state`, so that each row counts once.

        A metric that may need all rows is given them, and only the first replica keeps its sums.
        """
        if type(metric).update_state is keras.metrics.Mean.update_state:
            args = self._for_mean(*args, **kwargs)
            kwargs = {}
        is_local = _goes_by_rows(metric, (args, kwargs)) and not self._has_gathered
        is_local |= isinstance(metric, keras.metrics.Mean | keras.metrics.Sum) and not any(
            map(can_gather, tf.nest.flatten((args, kwargs)))
        )
        if is_local or not self._can_communicate(f"the metric {metric.name!r}"):
            with undone_unless(self.active, metric.variables), calls.handling(batch_ops=None):
                return update(*args, **kwargs)
        summed = [v for v in metric.variables if v.aggregation == "sum"]
        with undone_unless(current.id == 0, summed):
            return self._on_whole(update, *args, **kwargs)[0]

    def moments(self, original: Function, norm: Layer, inputs: Tensor, mask: Tensor) -> Nest:
        """Returns batch norm's mean and variance over all replicas, from one all-reduce."""
        built = self._built
        if self.real is not None:
            mask = self._without_padding(mask, inputs.shape[:-1])
        is_asked = norm.synchronized or built.config.batch_norm == "global"
        fix = ', or if all workers always go the same way, give Config(batch_norm="global")'
        is_local = (built.config.batch_norm or built.factory.batch_norm) == "local"
        if not (
            is_asked or (not is_local and self._can_communicate(f"batch norm {norm.name!r}", fix))
        ):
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
        """Replaces `Layer.add_loss`, to warn that the term comes from this replica's rows alone."""
        if layer.activity_regularizer is None and not self._has_gathered:
            self._notes.add(
                f"the step runs on each replica, so the loss that {layer.name!r} adds is that of "
                "the replica's rows. If it is no mean over rows, compute it from raydist.gather(...)"
            )
        original(layer, *args, **kwargs)

    def look_up(self, original: Function, layer: Layer, inputs: Tensor) -> Tensor:
        """Replaces `Embedding.call`, to read only the needed rows of a table that isn't sharded."""
        if tables.of(layer):
            return original(layer, inputs)
        return layer_calls.gather_rows(original, layer, inputs)

    def mix(self, call: Function, layer: Layer, data: Nest, training: bool = True) -> Nest:
        """Replaces the `call` of a layer that blends rows, such as `MixUp`, to give it all rows."""
        if not (training and self._can_communicate(f"the layer {layer.name!r}")):
            return call(data, training=training)
        self._refuse_padding(f"the layer {layer.name!r}")
        mixed, was_cut = self._on_whole(call, data, training=True)
        return tf.nest.map_structure(lambda each: self._own_share(each, was_cut), mixed)

    def shaped_draw(self, /, *args: Any, **kwargs: Any) -> Tensor:
        with calls.handling(batch_ops=None):  # One of these ops may call another.
            return noise.shaped(self._part, *args, **kwargs)

    def categorical_draw(self, /, *args: Any, **kwargs: Any) -> Tensor:
        return noise.categorical(self._part, *args, **kwargs)

    def note_stateful_draw(self, name: str) -> None:
        self._notes.add(
            f"the step runs on each replica and draws from tf.random ({name}). Its "
            "numbers are not those of one process, and differ after a resume. Use keras.random, "
            "with a keras.random.SeedGenerator"
        )

    def inline(self, _: Function, function: TfFunction, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a user's `tf.function` as plain code, so that it reuses no other step's trace."""
        fn = function.python_function
        if not tf.executing_eagerly():
            fn = tf_compat.with_autograph(fn)
        return fn(*args, **kwargs)

    def _for_mean(self, values: Tensor, sample_weight: Tensor = None) -> tuple[Tensor, Tensor]:
        """Returns the arguments for a `Mean` metric. A scalar is weighed by this replica's share.

        A loss's term is scaled by that share already, so it is unscaled first.
        """
        if tf.convert_to_tensor(values).shape.rank:
            return values, sample_weight
        values = self.unscale(values) if id(values) in self._terms else values
        return values, self.share if sample_weight is None else sample_weight

    def _on_whole(self, fn: Function, /, *args: Any, **kwargs: Any) -> tuple[Nest, Tensor]:
        """Calls `fn` with all replicas' rows. Returns its result, and whether those differed."""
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
        with calls.handling(batch_ops=None):
            return fn(*args, **kwargs), is_cut

    def _gather_once(self, own: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Gathers the tensors, unless all replicas have the same ones, such as gathered ones.

        Also returns whether the replicas had different ones.
        """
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
        """Returns whether a tensor on a TPU has the whole batch's rows already.

        No shape may depend on values there, so this goes by its size and the step's own `gather`.
        """
        is_fixed = self._built.replicas.comm.fixed_shapes
        return is_fixed and self._has_gathered and value.shape[0] == self._part.total

    def _may_have_rows(self, value: Any) -> bool:
        """Returns whether the first axis may be rows. With an open count, a static axis isn't."""
        is_open = tf.is_symbolic_tensor(self._part.rows)
        return can_gather(value) and not (is_open and value.shape[0] is not None)

    def _is_repeated(self, own: Tensor, gathered: Tensor) -> Tensor:
        """Returns whether all replicas had this tensor, up to rounding, and not as their rows."""
        mine, all_ = (tf.cast(tf.reshape(x, [-1]), tf.float32) for x in (own, gathered))
        length = tf.maximum(tf.size(mine), 1)
        repeated = tf.gather(tf.pad(mine, [[0, 1]]), tf.range(tf.size(all_)) % length)
        is_close = tf.reduce_all(tf.abs(all_ - repeated) <= 1e-5 * tf.reduce_max(tf.abs(all_)))
        return is_close & (tf.size(all_) % length == 0) & (tf.shape(own)[0] != self._part.rows)

    def _own_share(self, value: Tensor, was_cut: Tensor) -> Tensor:
        """Returns this replica's term or rows of a value that all replicas have computed."""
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
        """Returns `value * factor`, and remembers that it is this replica's term of a loss."""
        term = value * tf.cast(factor, value.dtype)
        self._terms[id(term)] = term
        return term

    def _without_padding(self, mask: Tensor | None, shape: tf.TensorShape) -> Tensor:
        """Returns a mask of this shape that also leaves out a TPU's padding."""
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

    def _can_communicate(self, what: str, other_fix: str = "") -> bool:
        """Returns whether a collective is safe here, and notes a warning if it is not.

        In a branch or a loop that some workers don't take, it would wait for ever.
        """
        is_nested = tf.compat.v1.get_default_graph() is not self._graph
        if is_nested:
            self._notes.add(
                f"the step runs on each replica, and {what} is inside an `if` or a loop on tensors, "
                f"so it sees only the replica's rows. Move it out{other_fix}"
            )
        return not is_nested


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


@contextlib.contextmanager
def undone_unless(keep: Tensor | None, variables: list[Any]) -> Iterator[None]:
    """Undoes this replica's writes to the variables, unless `keep` is true or `None`."""
    variables = [] if keep is None else variables
    before = copies.read(variables)
    yield
    copies.restore_unless(keep, variables, before)


@contextlib.contextmanager
def intercepting(built: BuiltModel) -> Iterator[None]:
    """Patches Keras and TensorFlow to call the `GlobalBatchOps` of each replica's thread.

    A thread whose `calls.context` has none gets the original functions, without Keras's scaling of
    losses by the replica count.
    """

    def of_class(method: Function) -> Function:
        def call(original: Function, /, *args: Any, **kwargs: Any) -> Nest:
            if ops := calls.context.batch_ops:
                return method(ops, original, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    def of_instance(method: Function) -> Function:
        def call(owner: object, original: Function, /, *args: Any, **kwargs: Any) -> Nest:
            if ops := calls.context.batch_ops:
                return method(ops, original, owner, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    def scaling(method: Function, _: Function, value: Tensor) -> Tensor:
        ops = calls.context.batch_ops
        return method(ops, value) if ops else value

    def note_stateful_draw(name: str) -> None:
        if ops := calls.context.batch_ops:
            ops.note_stateful_draw(name)

    metrics = built.resolved.metrics(compiled=False)
    mixers = [layer for layer in built.resolved.layers if type(layer) in _MIXERS]
    with (
        replica_compat.patched_losses(
            call=of_class(GlobalBatchOps.loss),
            reduce=of_class(GlobalBatchOps.reduce),
            scale=functools.partial(scaling, GlobalBatchOps.scale),
            unscale=functools.partial(scaling, GlobalBatchOps.unscale),
        ),
        replica_compat.patched_layers(
            of_class(GlobalBatchOps.moments), of_class(GlobalBatchOps.add_loss)
        ),
        keras_compat.patched_embedding_call(of_class(GlobalBatchOps.look_up), this_thread=False),
        replica_compat.patched_draws(
            of_class(GlobalBatchOps.shaped_draw),
            of_class(GlobalBatchOps.categorical_draw),
            note_stateful_draw,
        ),
        trace_compat.patched_user_functions(of_class(GlobalBatchOps.inline), this_thread=False),
        keras_compat.patched_methods(metrics, "update_state", of_instance(GlobalBatchOps.metric)),
        keras_compat.patched_methods(mixers, "call", of_instance(GlobalBatchOps.mix)),
    ):
        yield
