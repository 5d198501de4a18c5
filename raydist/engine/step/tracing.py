"""`Tracer`: traces a step as one process would take it on the global batch. It needs no worker."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat, tf_compat, trace_compat
from raydist.engine.inputs.batches import BatchLocation
from raydist.engine.layers import ShardedEmbedding
from raydist.engine.model import build, variables
from raydist.engine.model.metrics import is_summed
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.partition import draws, own_rows, reading, rewrites
from raydist.engine.partition.graph import Graph, Node, Value, ancestors
from raydist.engine.step import calls, deferring, forms, one_process, python_writes, text
from raydist.engine.step.batch import Batch
from raydist.engine.step.program import WRITES, BatchForm, Program
from raydist.engine.step.seams import Marker
from raydist.engine.types import Tensor, Variable
from raydist.errors import ModelError
from raydist.messages import ModelFactory
from raydist.util import checks


class AsksForReplicaError(Exception):
    """A `ModelSpec`'s step depends on which replica takes it, so it can't be traced as one process's."""


@dataclasses.dataclass(frozen=True)
class TraceOptions:
    """What a trace depends on, beside the model and the batch.

    Attributes:
        has_local_norms: Whether each replica's batch norms use its own rows' statistics.
        takes_turns: Whether a replica computes several micro-batches.
        has_peers: Whether there are several replicas.
        seed: Takes the place of the system's entropy in `tf.random`.
    """

    uses_xla: bool = False
    has_local_norms: bool = False
    takes_turns: bool = False
    has_peers: bool = False
    seed: int = 0

    @classmethod
    def of(
        cls, resolved: ResolvedSpec, factory: ModelFactory, replicas: int, *, on_tpu: bool = False
    ) -> "TraceOptions":
        config = factory.config
        return cls(
            uses_xla=not on_tpu and build.uses_xla(resolved, factory, replicas),
            has_local_norms=replicas > 1 and (config.batch_norm or factory.batch_norm) == "local",
            takes_turns=config.accumulate > 1,
            has_peers=replicas > 1,
            seed=config.seed,
        )


class Tracer:
    """A `Trace` of one model. Each call traces anew, and runs the user's Python."""

    def __init__(self, resolved: ResolvedSpec, options: TraceOptions) -> None:
        self._resolved = resolved
        self._options = options

    def __call__(self, form: BatchForm, training: bool) -> Program:
        resolved = self._resolved
        may_ask = resolved.has_spec_step(training=training) and copies.is_distributed(
            resolved.draws
        )
        with trace_compat.noting_replica_context() as asked:
            try:
                program = self._trace(form, training)
            except ModelError:
                raise
            except Exception:
                if not (asked and may_ask):
                    raise
        if asked and may_ask:
            raise AsksForReplicaError
        return program

    def _trace(self, form: BatchForm, training: bool) -> Program:
        resolved = self._resolved
        options = self._options
        marker = Marker(self._resolved)
        resolved.check_step(training=training)
        outcomes: list[one_process.Outcome] = []
        aggregated = self._aggregated(training)

        def step(tensors: list[Tensor], number: Tensor, first_rows: Tensor) -> list[Tensor]:
            given = forms.Given(form, tensors)
            zero = tf.constant(0)
            rows = tf.convert_to_tensor(given.rows)
            batch = Batch(
                given, None, BatchLocation(zero, 0, rows), None, rows, zero, number, training
            )
            if any(not each.trainable for each in aggregated):
                stack.enter_context(_own_rows_marked(batch))
            # Keras traces its step for the first batch's size, and again for any other.
            is_first_trace = keras_compat.is_of_first_trace(resolved.model, rows, first_rows)
            weight = tf.where(is_first_trace, rows, 1) if resolved.is_live else rows
            with keras_compat.weighing_output_losses(resolved.model, weight):
                outcomes[:] = [one_process.step_of(resolved, training)(batch)]
            is_second = False if resolved.is_custom else ~is_first_trace
            stream = 2 * (not training) + tf.cast(is_second, tf.int32)
            lasts = list(map(tf.convert_to_tensor, outcomes[0].lasts.values()))
            means = [tf.reduce_mean(tf.cast(each, tf.float64)) for each in lasts]
            return [stream, *outcomes[0].means.values(), *means, *lasts]

        scalars = tf.TensorSpec((), tf.int64), tf.TensorSpec((), tf.int32)
        with self._as_one_process(marker, aggregated), contextlib.ExitStack() as stack:
            function = tf.function(step, autograph=False, jit_compile=options.uses_xla)
            traced = function.get_concrete_function(forms.signature(form), *scalars)
        graph, handles = reading.read(traced, marker.seams, is_compiled=options.uses_xla)
        resources = trace_compat.owners_of(traced, handles)
        program = self._program(graph, resources, marker, outcomes[0], aggregated)
        # With a constant batch size, the graph no longer shows what a replica's own rows would give.
        rows = [each.shape[0] for each in form.operands if each.cut == "rows"]
        if program.aggregated and any(isinstance(each, int) for each in rows):
            raise AsksForReplicaError
        return program

    @contextlib.contextmanager
    def _as_one_process(self, marker: Marker, aggregated: Sequence[Variable]) -> Iterator[None]:
        resolved, options = self._resolved, self._options
        with (
            trace_compat.as_plain_variables(),
            trace_compat.tracing_anew(),
            contextlib.nullcontext() if resolved.is_live else tf_compat.seeded(options.seed),
            marker.updates_marked(),
            text.marked(marker.seams),
            python_writes.shared(self._on_each_replica(but=aggregated)),
            marker.tables_marked(are_sharded=options.has_peers),
            marker.norms_marked(is_local=options.has_local_norms, takes_turns=options.takes_turns),
        ):
            yield

    def _program(
        self,
        graph: Graph,
        resources: list[Variable | Tensor],
        marker: Marker,
        outcome: one_process.Outcome,
        may_aggregate: Sequence[Variable],
    ) -> Program:
        resolved = self._resolved
        found = variables.Variables(self._resolved)
        stream, *graph.outputs = graph.outputs
        if draws.has_stateful(graph):
            self._count_draws(graph, resources, stream)
        numbers = {id(each): number for number, each in enumerate(resources)}

        def numbered(some: Collection[Variable]) -> set[int]:
            return {numbers[at] for v in some if (at := id(copies.backing(v))) in numbers}

        metrics = numbered(found.groups["metrics"].values())
        statistics = numbered([v for x in resolved.batch_norms for v in x.non_trainable_weights])
        self._check_writes(graph, resources, numbered(found.by_key.values()))
        updated = [marker.updates[x.attrs["update"]][1] for x in graph.walk() if _is_in_graph(x)]
        aggregated = _written(
            graph, resources, numbered(may_aggregate).difference(*map(numbered, updated))
        )
        terms = [v for v in found.local.values() if is_summed(v)]
        summed = {
            number: Value(resources[number].dtype, tuple(resources[number].shape))
            for number in sorted(numbered(terms).difference(aggregated))
        }
        # Sums that wait travel with the gradients, unless the update has to come after them.
        _order_updates(graph, sorted(set(range(len(resources))) - metrics - statistics))
        reading.note_effects(graph, len(resources))
        rewrites.rewrite(graph)
        # A model's own step may also return plain numbers, which each step's history keeps.
        is_own = not (outcome.means or resolved.is_custom)
        sources = metrics if is_own else range(len(resources))
        split = deferring.split(graph, list(outcome.means), list(outcome.lasts), sources, summed)
        return Program(graph, *split, resources, summed, aggregated, marker.updates)

    def _count_draws(self, graph: Graph, resources: list[Variable | Tensor], stream: Value) -> None:
        counters = self._resolved.draws
        if not any(each is counters for each in resources):
            resources.append(counters)
        number = next(at for at, each in enumerate(resources) if each is counters)
        # The stream follows from the inputs alone, so it can come before the first draw.
        early = ancestors([stream])
        graph.nodes.sort(key=lambda node: node not in early)
        draws.make_stateless(graph, _handle(graph, number), stream, self._options.seed)

    def _check_writes(
        self, graph: Graph, resources: Sequence[Variable | Tensor], listed: Collection[int]
    ) -> None:
        needs_copies = copies.is_distributed(self._resolved.draws)
        lost = [
            each
            for number in sorted({number for _, number in _uses(graph, writes=True)})
            if isinstance(each := resources[number], tf.Variable)
            and (number not in listed or (needs_copies and not copies.is_distributed(each)))
        ]
        if lost:
            names = checks.listed(list(map(variables.path, lost)), 3)
            raise ModelError(
                f"The step writes to {names}, which no checkpoint would hold. List "
                "the variable, or the layer that has it, in raydist.ModelSpec(state={...})."
            )

    def _aggregated(self, training: bool) -> list[Variable]:
        """Returns the variables of a `ModelSpec` that keep TensorFlow's meaning on replicas."""
        resolved, options = self._resolved, self._options
        is_spec = resolved.has_spec_step(training=training)
        if not (is_spec and options.has_peers) or options.takes_turns:
            return []
        found = variables.Variables(resolved)
        others = {id(v) for norm in resolved.batch_norms for v in norm.non_trainable_weights}
        others.update(id(found.by_key[key]) for key in found.keys("metrics", "optimizer"))
        return [
            each
            for each in found.by_key.values()
            if id(each) not in others
            and (copies.is_local(each) or copies.aggregation(each) != "none")
        ]

    def _on_each_replica(self, but: Sequence[Variable]) -> list[Variable]:
        """Returns the variables of which each of several replicas has a copy that is never sharded."""
        resolved = self._resolved
        if not self._options.has_peers:
            return []
        found = variables.Variables(resolved)
        left_out = {id(x) for x in but if not x.trainable}
        left_out.update(id(x) for x in found.groups["optimizer"].values() if len(x.shape))
        tables = [x for x in resolved.layers if isinstance(x, ShardedEmbedding)]
        left_out.update(id(weight) for layer in tables for weight in layer.weights)
        needs_copies = copies.is_distributed(resolved.draws)
        return [
            each
            for each in found.by_key.values()
            if id(each) not in left_out and (copies.is_distributed(each) or not needs_copies)
        ]


@contextlib.contextmanager
def _own_rows_marked(batch: Batch) -> Iterator[None]:
    """Marks what a step on a replica would get otherwise than from its own rows."""
    batch.global_size = own_rows.marked("total", batch.global_size)
    batch.first_row = own_rows.marked("first_row", batch.first_row)
    with (
        calls.handling(gather=functools.partial(own_rows.marked, "gathered")),
        trace_compat.passing_scaled_losses(functools.partial(own_rows.marked, "term")),
    ):
        yield


def _is_in_graph(node: Node) -> bool:
    return node.op == "apply" and node.attrs["is_in_graph"]


def _written(
    graph: Graph, resources: Sequence[Variable | Tensor], aggregated: Collection[int]
) -> dict[int, str]:
    """Returns the aggregation of each of these variables that the step writes to."""
    reads = [number for _, number in _uses(graph, writes=False) if number in aggregated]
    writes = [(x.op, number) for x, number in _uses(graph, writes=True) if number in aggregated]
    if any(op not in WRITES for op, _ in writes) or any(
        copies.is_local(resources[at]) for at in reads
    ):
        raise AsksForReplicaError
    return {number: copies.aggregation(resources[number]) for _, number in writes}


def _uses(graph: Graph, *, writes: bool) -> Iterator[tuple[Node, int]]:
    """Yields TensorFlow's ops that write to a resource, or those that only read it, with its number."""
    for node in graph.walk():
        if node.definition and bool(node.writes) == writes:
            yield from ((node, number) for number in node.reads if number >= 0)


def _handle(graph: Graph, number: int) -> Value:
    graph.nodes.insert(0, Node("resource", [], [Value(tf.resource, ())], {"number": number}))
    return graph.nodes[0].outputs[0]


def _order_updates(graph: Graph, touched: Sequence[int]) -> None:
    """An update keeps its place among the uses of these resources."""
    if updates := [node for node in graph.walk() if node.op == "apply"]:
        handles = [_handle(graph, number) for number in touched]
        for node in updates:
            node.inputs = node.inputs[: node.attrs["gradients"]] + handles
