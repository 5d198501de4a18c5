"""Runs a sharded update: reduce-scatter, the update of one replica's shards, and all-gather."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import keras
import tensorflow as tf

from raydist.engine.comm import copies, gradients
from raydist.engine.comm.communicator import RingCommunicator, current
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import optimizer_compat, variable_compat
from raydist.engine.sharding import factored, layout, storage, tables
from raydist.engine.sharding.layout import ShardLayout
from raydist.engine.types import Function, Gradient, Optimizer, Tensor, Variable

Bucket = Sequence[tuple[Variable, ShardLayout]]


@dataclasses.dataclass
class GradientTotals:
    """Holds what an update has to know about all replicas' shards of the gradients.

    Attributes:
        are_finite: Whether all gradients are finite, or `None` if the loss is not scaled.
        squares: The squared norm of each gradient that is clipped by norms, by its weight's id.
    """

    are_finite: Tensor | None
    squares: dict[int, Tensor]


class ShardedOptimizer:
    """Runs a Keras optimizer, whose slots are sharded already, on the current replica's shards.

    The optimizer itself does the update. It is given a proxy for each weight, which has only the
    replica's values, and is told the gradients' norms and whether all gradients are finite.

    Attributes:
        variables: The proxies' scratch variables. No value in them is needed in the next step.
    """

    def __init__(self, optimizer: Optimizer, replicas: Replicas, buckets: Sequence[Bucket]) -> None:
        self._optimizer = optimizer
        self._comm = replicas.comm
        self._buckets = buckets
        self._layouts = {id(weight): cut for bucket in buckets for weight, cut in bucket}
        self._leaves = [leaf for leaf in optimizer_compat.leaves(optimizer) if leaf.built]
        self._slots = [slot for slot in optimizer.variables if storage.of(slot)]
        self._proxies: list[dict[int, Variable]] = [{} for _ in replicas.devices]
        self.variables = []
        for index, device in enumerate(replicas.devices):
            for weight in optimizer_compat.weights_of(optimizer):
                if table := storage.of(weight):
                    stored = table.shards[index]
                elif cut := self._layouts.get(id(weight)):
                    shape = tf.TensorShape(cut.shape_of(replicas.first + index))
                    stored = variable_compat.like(weight, shape, device)
                    self.variables.append(stored)
                else:
                    continue
                made = variable_compat.proxy(weight, stored, constrained=bool(table))
                self._proxies[index][id(weight)] = made

    def reduce_scatter(
        self, grads: Sequence[Gradient], weights: Sequence[Variable], gradient_dtype: str | None
    ) -> dict[int, Tensor]:
        """Returns this replica's shard of each dense gradient's sum, by its sharded weight's id."""
        dense = {id(w): g for g, w in zip(grads, weights, strict=True) if isinstance(g, tf.Tensor)}
        found: dict[int, Tensor] = {}
        for buckets in self._comm.rounds(self._only(dense)):
            found |= self._own_parts(buckets, dense, gradient_dtype)
        return found

    def _own_parts(
        self, buckets: Sequence[Bucket], grads: Mapping[int, Tensor], gradient_dtype: str | None
    ) -> dict[int, Tensor]:
        """Reduce-scatters one round's buckets, and sends a large matrix as factors if that pays."""
        dense = {id(weight): grads[id(weight)] for bucket in buckets for weight, _ in bucket}
        alone = [b for b in buckets if len(b) == 1 and factored.may_pay(self._comm, b[0][1])]
        products = {
            id(weight): factored.FactoredGradient(dense[id(weight)], cut, gradient_dtype)
            for ((weight, cut),) in alone
        }
        rest = [bucket for bucket in buckets if id(bucket[0][0]) not in products]
        payloads = [product.payload for product in products.values()]
        with self._comm.after([g for key, g in dense.items() if key not in products]):
            payloads = cast(RingCommunicator, self._comm).gather_rows(payloads) if payloads else []
        found = self._reduce_scatter(rest, dense, gradient_dtype)

        def send_whole(bucket: Bucket, key: int, gradient: Tensor) -> Tensor:
            return self._reduce_scatter([bucket], {key: gradient}, gradient_dtype)[key]

        for bucket, (key, product), rows in zip(alone, products.items(), payloads, strict=True):
            found[key] = product.own_part(rows, functools.partial(send_whole, bucket, key))
        return found

    def _reduce_scatter(
        self, buckets: Sequence[Bucket], dense: Mapping[int, Tensor], gradient_dtype: str | None
    ) -> dict[int, Tensor]:
        packed = [_packed([dense[id(weight)] for weight, _ in bucket]) for bucket in buckets]
        sent = [gradients.cast_for_sending(each, gradient_dtype) for each in packed]
        summed = self._comm.reduce_scatter(sent, _bounds(buckets))
        found = {}
        for bucket, own in zip(buckets, summed, strict=True):
            pieces = tf.split(own, [len(cut.span(current.id)) for _, cut in bucket])
            for (weight, cut), piece in zip(bucket, pieces, strict=True):
                shaped = tf.reshape(piece, cut.shape_of(current.id))
                found[id(weight)] = tf.cast(shaped, dense[id(weight)].dtype)
        return found

    def own_part(self, summed: Gradient, weight: Variable) -> Gradient:
        """Returns this replica's shard of a summed gradient that all replicas have whole."""
        table = storage.of(weight)
        cut = table.layout if table else self._layouts.get(id(weight))
        own = summed if summed is None or cut is None else _own_part(summed, cut)
        return tables.with_penalty(own, summed, table) if table and own is not None else own

    def proxy(self, weight: Variable) -> Variable:
        """Returns the current replica's proxy of a sharded weight, or else the weight itself."""
        return self._proxies[current.index].get(id(weight), weight)

    @contextlib.contextmanager
    def updating(
        self, grads: Sequence[Gradient], weights: Sequence[Variable], totals: GradientTotals
    ) -> Iterator[None]:
        """Copies the weights into their proxies before the block, and all-gathers them after it."""
        changed = {id(w) for g, w in zip(grads, weights, strict=True) if g is not None}
        changed |= {id(weight) for weight, _ in optimizer_compat.moving_averages(self._optimizer)}
        buckets = self._only(changed)
        for weight, cut in (pair for bucket in buckets for pair in bucket):
            self._stored(weight).assign(_own_part(copies.of(weight), cut), read_value=False)
        yield
        own = [_packed([self._stored(weight) for weight, _ in bucket]) for bucket in buckets]
        keys = [(id(self), *(id(weight) for weight, _ in bucket)) for bucket in buckets]
        gathered = self._comm.concat_parts(own, _bounds(buckets), keys)
        for bucket, packed in zip(buckets, gathered, strict=True):
            pieces = tf.split(packed, [cut.bounds[-1] for _, cut in bucket])
            for (weight, cut), piece in zip(bucket, pieces, strict=True):
                copies.of(weight).assign(tf.reshape(piece, cut.shape), read_value=False)
        # Constraints come last, as in Keras. They get the whole weight, since they may take norms.
        for gradient, weight in zip(grads, weights, strict=True):
            is_constrained = gradient is not None and weight.constraint is not None
            if is_constrained and id(weight) in self._layouts:
                self._constrain(weight, totals.are_finite)

    def _constrain(self, weight: Variable, is_updated: Tensor | None) -> None:
        copy = copies.of(weight)
        with copies.as_plain_variables(optimizer_compat.weights_of(self._optimizer)):
            new = weight.constraint(weight if isinstance(weight, keras.Variable) else copy)
        if is_updated is not None:
            new = tf.where(is_updated, new, copy)
        copy.assign(new, read_value=False)

    def totals(
        self, grads: Sequence[Gradient], weights: Sequence[Variable], finite: Function
    ) -> GradientTotals:
        """Returns the whole gradients' norms, and whether all are finite.

        That takes one all-reduce, and only for an optimizer that clips by norms or scales the loss.
        """
        by_weight = {id(w): g for g, w in zip(grads, weights, strict=True) if g is not None}
        terms = {}
        for leaf in filter(lambda leaf: leaf.clipnorm or leaf.global_clipnorm, self._leaves):
            for at, weight in enumerate(optimizer_compat.weights_of(leaf)):
                if id(weight) in by_weight:
                    square = _square(self._before_clipping(leaf, at, by_weight[id(weight)]))
                    # All replicas have the gradient of a weight that isn't sharded.
                    counts = self.proxy(weight) is not weight or current.id == 0
                    terms[id(weight)] = square if counts else tf.zeros_like(square)
        scales_loss = optimizer_compat.scales_loss(self._optimizer)
        if not (terms or scales_loss):
            return GradientTotals(None, {})
        is_bad = tf.cast(~finite(grads) if scales_loss else False, tf.float64)
        bad, *squares = tf.unstack(self._comm.all_reduce(tf.stack([is_bad, *terms.values()])))
        are_finite = bad == 0 if scales_loss else None
        return GradientTotals(are_finite, dict(zip(terms, squares, strict=True)))

    @contextlib.contextmanager
    def shown(self, totals: GradientTotals, weights: Sequence[Variable]) -> Iterator[None]:
        """Makes the optimizer work on this replica's shards, and on `totals`, inside the block."""
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            enter(variable_compat.shown_as(self._slots, list(map(copies.of, self._slots))))
            if totals.are_finite is not None:
                enter(optimizer_compat.patched_finite_check(self._optimizer, totals.are_finite))
            for leaf in self._leaves:
                own = set(map(id, optimizer_compat.weights_of(leaf))) & totals.squares.keys()
                if squares := [totals.squares[id(each)] for each in weights if id(each) in own]:
                    clip = functools.partial(_clip, leaf, squares)
                    enter(optimizer_compat.patched_clipping(leaf, clip))
                enter(optimizer_compat.patched_update_step(leaf, _unless_empty))
                enter(optimizer_compat.averaging(leaf, self._proxies[current.index]))
            yield

    def _before_clipping(self, leaf: Optimizer, at: int, gradient: Gradient) -> Gradient:
        """Returns the gradient that Keras will clip, after unscaling and accumulation.

        It is computed again here, because no collective can run where Keras computes it.
        """
        if optimizer_compat.scales_loss(self._optimizer):
            gradient = keras.ops.divide(gradient, copies.of(self._optimizer.dynamic_scale))
        if leaf.loss_scale_factor is not None:
            gradient = gradient / leaf.loss_scale_factor
        if steps := leaf.gradient_accumulation_steps:
            gradient = (copies.of(optimizer_compat.accumulators(leaf)[at]) + gradient) / steps
        return gradient

    def _stored(self, weight: Variable) -> tf.Variable:
        return copies.backing(self.proxy(weight))

    def _only(self, ids: Mapping[int, object] | set[int]) -> list[Bucket]:
        """Returns the buckets with only the weights of these ids.

        The last layers' buckets come first, as their gradients do.
        """
        kept = ([pair for pair in bucket if id(pair[0]) in ids] for bucket in self._buckets[::-1])
        return list(filter(None, kept))


def _packed(values: Sequence[Tensor]) -> Tensor:
    return tf.concat([tf.reshape(value, [-1]) for value in values], 0)


def _bounds(buckets: Sequence[Bucket]) -> list[list[int]]:
    return [layout.buffer_bounds([cut for _, cut in bucket]) for bucket in buckets]


def _own_part(whole: Gradient | tf.Variable, cut: ShardLayout) -> Gradient:
    """Returns the current replica's shard of a whole variable, or of a dense or sparse gradient."""
    span = cut.span(current.id)
    shape = cut.shape_of(current.id)
    if cut.is_whole(current.id):
        return whole if isinstance(whole, tf.IndexedSlices) else tf.convert_to_tensor(whole)
    if not isinstance(whole, tf.IndexedSlices):
        return tf.reshape(tf.reshape(whole, [-1])[span.start : span.stop], shape)
    # Repeated indices stay apart, as they would in one process.
    values = whole.values
    places = tf.cast(whole.indices, tf.int64)
    width = cut.bounds[-1] // cut.shape[0]
    if cut.by_rows:
        span = range(span.start // width, span.stop // width)
    else:
        places = tf.reshape(places[:, None] * width + tf.range(width, dtype=tf.int64), [-1])
        values = tf.reshape(values, [-1])
    own = tf.where((places >= span.start) & (places < span.stop))[:, 0]
    return tf.IndexedSlices(
        tf.gather(values, own), tf.gather(places, own) - span.start, tf.constant(shape)
    )


def _square(gradient: Tensor) -> Tensor:
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    wide = values if values.dtype.size >= 4 else tf.cast(values, tf.float32)
    return tf.cast(tf.reduce_sum(tf.square(wide)), tf.float64)


def _clip(
    leaf: Optimizer, squares: list[Tensor], _: Function, grads: list[Tensor]
) -> list[Gradient]:
    """Clips shards of gradients by Keras's formulas, with the norms of the whole gradients."""
    if leaf.global_clipnorm:
        norm = tf.sqrt(tf.add_n(squares))
        most = leaf.global_clipnorm
        # `norm - norm` is NaN for an infinite norm, which Keras passes on too.
        scale = most * tf.minimum(1 / norm, 1 / most) + (norm - norm)
        return [tf.convert_to_tensor(each) * tf.cast(scale, each.dtype) for each in grads]
    scales = (leaf.clipnorm / tf.maximum(tf.sqrt(each), leaf.clipnorm) for each in squares)
    return list(map(gradients.scaled, grads, scales))


def _unless_empty(original: Function, gradient: Gradient, shard: tf.Variable, rate: Tensor) -> None:
    """Runs the optimizer's `update_step`, unless this replica has no values of the weight."""
    if shard.shape.num_elements():
        original(gradient, shard, rate)
