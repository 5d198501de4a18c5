"""`PartitionedStep`: each local replica computes its part of a traced step."""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from raydist.engine.comm import copies, gradients, sums
from raydist.engine.comm.communicator import current, on_host
from raydist.engine.inputs.batches import Rows
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.metrics import Results, Totals
from raydist.engine.partition.emit import emit
from raydist.engine.partition.graph import Node
from raydist.engine.partition.reading import resource_number
from raydist.engine.sharding import tables
from raydist.engine.step import agreement
from raydist.engine.step.program import WRITES, BatchForm, Program
from raydist.engine.step.programs import Programs
from raydist.engine.step.step_input import StepInput
from raydist.engine.step.update import Updater
from raydist.engine.types import Gradient, Optimizer, Tensor
from raydist.errors import ConfigError, ModelError


class PartitionedStep:
    """The `Step` of all that TensorFlow can trace.

    Args:
        form: What its batches are traced as.
        first_rows: Those of the input's first batch.
        fixed_rows: What the feed pads each replica's rows to, if shapes must be fixed.
    """

    def __init__(
        self,
        updater: Updater,
        programs: Programs,
        feed: StepInput,
        form: BatchForm,
        training: bool,
        first_rows: int,
        fixed_rows: int = 0,
    ) -> None:
        self._updater = updater
        self._feed = feed
        self._form = form
        self._first_rows = first_rows
        self._program = program = programs.program(form, training)
        layout = dataclasses.replace(programs.layout, has_empty=feed.guarded, fixed_rows=fixed_rows)
        self._graph = programs.for_replicas(form, training, layout, first_rows)
        agreement.check(updater.built, program, self._graph)
        used = {value for node in program.graph.nodes for value in node.uses}
        self._used = [at for at, x in enumerate(program.graph.inputs[:-2]) if x in used]
        self.lasts = program.lasts
        self.notes = set[str]()

    def __call__(self, rows: Rows, step: Tensor) -> list[dict[str, Tensor]]:
        return self._updater.built.replicas.run(lambda _: self._on_replica(rows, step))

    def _on_replica(self, rows: Rows, step: Tensor) -> dict[str, Tensor]:
        tensors, sizes = self._feed.inputs(rows, self._form, self._used)
        with on_host():
            inputs = [*tensors, step, tf.constant(self._first_rows)]
            active = sizes["count", 0] > 0 if self._feed.guarded else True
        replica = _CurrentReplicaSeams(self._updater, self._program, active)
        turns = self._updater.built.num_microbatches
        terms = emit(self._graph, inputs, sizes | {("replica",): current.id}, replica, turns)
        return dict(zip(self._program.names, terms, strict=True))

    def results(self, totals: Totals) -> Results:
        program = self._program
        by_id = {id(copies.backing(v)): total for v, total in totals}
        read = [resource_number(x.node.inputs[0]) for x in program.results.inputs if x.node]
        inputs = [by_id[id(program.resources[number])] for number in read]
        made = emit(program.results, inputs, {}, _CurrentReplicaSeams(self._updater, program, True))
        return dict(zip(program.result_names, made, strict=True))


@dataclasses.dataclass
class _CurrentReplicaSeams:
    """What the current replica does at a graph's seams. Unless it is `active`, it has no rows."""

    updater: Updater
    program: Program
    active: bool | Tensor

    @property
    def _built(self) -> BuiltModel:
        return self.updater.built

    def handle(self, number: int) -> Tensor:
        resource = self.program.resources[number]
        return copies.of(resource).handle if isinstance(resource, tf.Variable) else resource

    def seam(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        if node.op in ("all_sum", "sum_now"):
            return sums.all_sum(self._built.replicas.comm, inputs)
        if node.op == "apply":
            return self._apply(node, inputs)
        variable = self.program.resources[resource_number(node.inputs[0])]
        if node.op == "write":
            self._write(variable, WRITES[node.attrs["op"]], *inputs[1:])
            return []
        (table,) = (x for x in self._built.tables if copies.backing(x.variable) is variable)
        return [tables.exchange(table, inputs[1]) if node.op == "lookup" else tables.penalty(table)]

    def meeting_in(self, loop: Callable[[], list[Tensor]]) -> list[Tensor]:
        return self._built.replicas.comm.meeting_in(loop)

    def _apply(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        optimizer, weights = self.program.updates[node.attrs["update"]]
        if not optimizer.built:
            raise ModelError(
                f"The optimizer {optimizer.name!r} is not used in the first step, so its variables "
                "are not known. Call its build(variables) before training."
            )
        if node.attrs["is_in_graph"]:
            return self._after_update_in_graph(node, optimizer, inputs)
        grads = list[Gradient]()
        pending = iter(inputs)
        for weight, count in zip(weights, node.attrs["counts"], strict=True):
            parts = [next(pending) for _ in range(count)]
            given = tf.IndexedSlices(*parts) if count == 2 else parts[0] if count else None
            grads.append(gradients.with_static_shape(given, weight))
        if node.attrs["is_summed"]:
            self.updater.apply(optimizer, grads, weights)
            return []
        # Sums that were waiting go along with the gradients, which saves a collective.
        others = inputs[len(inputs) - len(node.outputs) :]
        is_exact = not self._built.config.gradient_dtype
        fits = [is_exact and x.dtype == tf.float32 and x.shape.is_fully_defined() for x in others]
        carried, apart = (
            [x for x, fit in zip(others, fits, strict=True) if fit == wanted]
            for wanted in (True, False)
        )
        totals = {
            False: iter(sums.all_sum(self._built.replicas.comm, apart)),
            True: iter(self.updater.update(optimizer, grads, weights, carried)),
        }
        return [next(totals[fit]) for fit in fits]

    def _after_update_in_graph(
        self, node: Node, optimizer: Optimizer, inputs: list[Tensor]
    ) -> list[Tensor]:
        if self._built.config.gradient_dtype:
            raise ConfigError(
                f"gradient_dtype can't be honoured, since an update of {optimizer.name!r} draws random "
                "numbers, calls Python or writes to other variables. Leave it out."
            )
        totals = [inputs[0], *inputs[len(inputs) - len(node.outputs) :]]
        if not node.attrs["is_summed"]:
            totals = sums.all_sum(self._built.replicas.comm, totals)
        self.updater.count_nonfinite(totals[0])
        return totals[1:]

    def _write(self, variable: tf.Variable, method: str, *operands: Tensor) -> None:
        """Writes as the step's own code would on this replica, with TensorFlow's meaning."""
        value = tf.IndexedSlices(*operands[::-1]) if len(operands) == 2 else operands[0]
        restored = [variable] if copies.is_local(variable) and self.active is not True else []
        before = copies.read(restored)
        current.active = self.active
        try:
            getattr(variable, method)(value)
        finally:
            del current.active
        copies.restore_unless(self.active, restored, before)
