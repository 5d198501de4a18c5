"""Marks the seams of a traced step, which are the places where raydist does the work itself.

Those are an optimizer's update, a sharded table's lookup, batch norm on a part of the batch, and
`TextVectorization`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat, optimizer_compat, trace_compat
from raydist.engine.layers import ShardedEmbedding
from raydist.engine.model import layer_calls
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.partition import graph_reader, resharding
from raydist.engine.partition.emit import Replica, emit
from raydist.engine.partition.graph import Graph, Node, Value, static_shape
from raydist.engine.partition.graph_reader import Seams
from raydist.engine.sharding import inspection, tables
from raydist.engine.step import update
from raydist.engine.types import Function, Gradient, Layer, Optimizer, Tensor, Variable
from raydist.errors import ModelError


class SeamMarker:
    """Replaces some of Keras's calls with seams, during one trace.

    Attributes:
        updates: The optimizer and the weights of each "apply" seam, as in `Program.updates`.
    """

    def __init__(self, resolved: ResolvedSpec) -> None:
        self._resolved = resolved
        self.seams = Seams()
        self.updates = list[tuple[Optimizer, list[Variable]]]()

    def updates_marked(self) -> contextlib.AbstractContextManager[None]:
        """Turns each call of an optimizer's `apply` in the block into an "apply" seam."""
        optimizers = list(self._resolved.optimizers.values())
        return keras_compat.patched_methods(optimizers, "apply", self._apply)

    def all_updates_marked(self) -> contextlib.AbstractContextManager[None]:
        """Does the same for optimizers that are not known yet, and builds them on their first use.

        One that overrides `apply` stays in the graph, op by op.
        """

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def apply(
            original: Function,
            optimizer: Optimizer,
            grads: Sequence[Gradient],
            trainable_variables: Sequence[Variable] | None = None,
        ) -> Any:
            is_overridden = type(optimizer).apply is not keras.Optimizer.apply
            if is_overridden or tf.executing_eagerly():
                return original(optimizer, grads, trainable_variables)
            if trainable_variables and not optimizer.built:
                with keras.name_scope(optimizer.name, caller=optimizer):
                    optimizer.build(list(trainable_variables))
            own = functools.partial(original, optimizer)
            return self._apply(optimizer, own, grads, trainable_variables)

        return optimizer_compat.patched_apply(apply)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _apply(
        self,
        optimizer: Optimizer,
        original: Function,
        grads: Sequence[Gradient],
        trainable_variables: Sequence[Variable] | None = None,
    ) -> None:
        if not len(grads):
            return
        weights = trainable_variables or optimizer_compat.weights_of(optimizer)
        if len(grads) != len(weights):
            raise ValueError(f"Got {len(grads)} gradients for {len(weights)} variables.")
        is_in_graph = inspection.has_effects(optimizer, weights)
        if is_in_graph:
            optimizer_compat.leave_strategy(optimizer)
            is_bad = update.nonfinite_flag(optimizer, grads)
            original(grads, weights)
            # All that is left for the seam is to count a step whose gradients aren't finite.
            grads = [is_bad]
        tensors = list[Tensor]()
        sparse = []
        # A seam that takes no variable would have no effect, and be dropped.
        handle = copies.of(self._resolved.draws, 0).handle
        for gradient in grads:
            if isinstance(gradient, tf.IndexedSlices):
                sparse.append(len(tensors))
                tensors += [gradient.values, gradient.indices]
            elif gradient is not None:
                tensors.append(tf.convert_to_tensor(gradient))
        attrs = {
            "gradients": len(tensors),
            "sparse": sparse,
            "update": len(self.updates),
            "is_summed": True,
            "is_in_graph": is_in_graph,
            "counts": [(x is not None) + isinstance(x, tf.IndexedSlices) for x in grads],
        }
        self.updates.append((optimizer, list(map(trace_compat.container_of, weights))))
        self.seams.mark(Node("apply", [], [], attrs), [*tensors, handle])

    @contextlib.contextmanager
    def tables_marked(self, *, are_sharded: bool) -> Iterator[None]:
        """Turns a sharded table's lookups and regularizer into seams, for the block.

        Any other `Embedding` reads only the rows that it needs.
        """
        found = [x for x in self._resolved.layers if isinstance(x, ShardedEmbedding) and x.built]
        regularized = [x.weights[0] for x in found if are_sharded and x.weights[0].regularizer]

        def call(original: Function, layer: Layer, inputs: Tensor) -> Tensor:
            if not (are_sharded and isinstance(layer, ShardedEmbedding)):
                return layer_calls.gather_rows(original, layer, inputs)
            table = layer.weights[0]
            fetch = functools.partial(self._of_table, "lookup", (None, table.shape[1]), table)
            return tf.cast(tables.look_up(layer, inputs, fetch), layer.compute_dtype)

        def penalty(table: Variable, _: Tensor) -> Tensor:
            return tables.with_penalty_gradient(table, self._of_table("penalty", (), table))

        if regularized and self._resolved.has_own_step(training=True):
            raise ModelError(
                f"The model's own step would need the whole gradient of the regularizer of "
                f"{regularized[0].path!r}. Use activity_regularizer, or the optimizer's weight_decay."
            )
        before = [table.regularizer for table in regularized]
        for table in regularized:
            table.regularizer = functools.partial(penalty, table)
        try:
            with keras_compat.patched_embedding_call(call, this_thread=True):
                yield
        finally:
            for table, regularizer in zip(regularized, before, strict=True):
                table.regularizer = regularizer

    def _of_table(
        self, op: str, shape: tuple[int | None, ...], table: Variable, *ids: Tensor
    ) -> Tensor:
        """Marks a sharded table's "lookup" or "penalty", and returns its result."""
        seam = Node(op, [], [Value(tf.as_dtype(table.dtype), shape)])
        return self.seams.mark(seam, [copies.of(table, 0).handle, *ids])[0]

    def text_marked(self) -> contextlib.AbstractContextManager[None]:
        """Turns each `TextVectorization` into one "by_rows" seam, if its rows are independent.

        Inside the layer, words are numbered through the whole batch, which no rule could follow.
        """
        return keras_compat.patched_text_call(functools.partial(_vectorize, self.seams))

    def norms_marked(
        self, *, is_local: bool, has_microbatches: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Has each batch norm in the block take its statistics from a part of the batch.

        With `is_local` that is a replica's rows, and with `has_microbatches` a micro-batch.
        """

        def call(
            original: Function,
            norm: keras.layers.BatchNormalization,
            inputs: Tensor,
            training: bool | None = None,
            mask: Tensor = None,
        ) -> Tensor:
            spans_replicas = norm.synchronized or not is_local
            if not (training and norm.trainable) or (spans_replicas and not has_microbatches):
                return original(norm, inputs, training=training, mask=mask)
            group_sum = functools.partial(self._group_sum, spans_replicas, inputs)
            return layer_calls.batch_norm_in_groups(norm, inputs, mask, group_sum)

        return keras_compat.patched_batch_norm_call(call)

    def _group_sum(self, spans_replicas: bool, like: Tensor, values: Tensor) -> Tensor:
        """Returns for each row the sum over the rows that share its statistics.

        The gradient of this sum is the same sum of the upstream gradient.
        """

        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def summed(values: Tensor) -> tuple[Tensor, Function]:
            output = Value(values.dtype, static_shape(values))
            attrs = {"spans_replicas": spans_replicas}
            seam = Node("group_sum", [], [output], attrs, fn=resharding.whole_group_sum)
            backward = functools.partial(self._group_sum, spans_replicas, like)
            return self.seams.mark(seam, [like, values])[0], lambda upstream: backward(upstream)

        return summed(tf.convert_to_tensor(values))


def _vectorize(seams: Seams, original: Function, layer: Layer, inputs: Tensor) -> Tensor:
    # A user's own function may do anything, so it stays in the step's graph.
    with keras_compat.standardizing_apart(layer) as (standardize, is_split_by_keras):
        inputs = standardize(inputs)
        if not (is_split_by_keras and isinstance(inputs, tf.Tensor) and inputs.shape.rank):
            return original(layer, inputs)
        function = tf.function(lambda rows: original(layer, rows), autograph=False)
        traced = function.get_concrete_function(
            tf.TensorSpec([None, *inputs.shape[1:]], inputs.dtype)
        )
        made = traced.structured_outputs
        # An open width is that of the batch's longest text.
        if not (isinstance(made, tf.Tensor) and made.shape[1:].is_fully_defined()):
            return original(layer, inputs)
    graph, handles = graph_reader.read(traced)
    output = Value(made.dtype, (inputs.shape[0], *made.shape[1:]))
    seam = Node("by_rows", [], [output], fn=functools.partial(_run_vectorizer, graph))
    return seams.mark(seam, [inputs, *handles])[0]


def _run_vectorizer(graph: Graph, rows: Tensor, *handles: Tensor) -> list[Tensor]:
    return emit(graph, [rows], {}, _LookupTables(handles))


@dataclasses.dataclass
class _LookupTables(Replica):
    """Gives a `TextVectorization`'s graph its lookup tables, which are all that it needs."""

    handles: Sequence[Tensor]

    def handle(self, number: int) -> Tensor:
        return self.handles[number]

    def seam(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        raise AssertionError(f"The layer's graph has the seam {node}.")
