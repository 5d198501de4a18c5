"""Holds, on a worker, the traced steps that the caller of `fit` has sent."""

import contextlib
import dataclasses
from collections.abc import Iterator

import keras

from raydist.engine.comm import copies
from raydist.engine.model.attributes import Attributes, AttributeValues
from raydist.engine.model.built import BuiltModel
from raydist.engine.sharding import storage as sharding
from raydist.engine.shipping import programs, resources
from raydist.engine.shipping.model_proxy import ModelProxy
from raydist.engine.shipping.packing import Packed, Shared
from raydist.engine.step.program import BatchForm, Program
from raydist.engine.types import Variable
from raydist.messages import TEST, NotTracedError, StepKind, TraceWanted

_ON_TABLES = "LookupTable", "python"

PythonChanges = dict[tuple[BatchForm, StepKind], AttributeValues]
"""For each traced step, callbacks' changes to the attributes that its Python functions read."""


@dataclasses.dataclass(frozen=True)
class Delivery:
    """Carries one traced step to the workers, in answer to a `TraceWanted`.

    Attributes:
        program: The packed `Program`, or `None` if tracing raised an error, which the caller keeps.
        settings: The plain attributes of the optimizers and constraints when the step was traced.
    """

    form: BatchForm
    kind: StepKind
    program: Packed | None
    settings: AttributeValues


class GraphReceiver:
    """Implements `Trace` on a worker by looking up the steps that the `GraphSender` has sent.

    For a step that it lacks it raises `TraceWanted`, which ends the worker's call so that the
    driver can deliver the step.
    """

    def __init__(self, built: BuiltModel) -> None:
        self._built = built
        resolved = built.resolved
        self._shared = Shared()
        self._tables = resources.tables_of(resolved.model)
        self._wrappers: dict[int, Variable] = {}
        if isinstance(resolved, ModelProxy):
            self._shared = resolved.shared
            self._tables = resolved.tables
            self._wrappers = resolved.wrappers
        self._writes_tables = False
        self._updating = programs.attributes_for_updates(resolved)
        self._settings = AttributeValues()
        self._for_python: dict[tuple[BatchForm, StepKind], Attributes] = {}
        self._programs: dict[tuple[BatchForm, StepKind], Program | None] = {}

    def __call__(self, form: BatchForm, kind: StepKind) -> Program:
        if (form, kind) not in self._programs:
            raise TraceWanted(form, kind)
        if program := self._programs[form, kind]:
            return program
        raise NotTracedError(form, kind)

    def add(self, delivery: Delivery) -> None:
        """Unpacks a delivered step, and keeps it."""
        with self._built.replicas.scope():
            program = delivery.program(self._shared) if delivery.program else None
        key = (delivery.form, delivery.kind)
        self._programs[key] = program
        nodes = program.graph.walk() if program and self._tables else ()
        self._writes_tables |= any(x.writes and x.op.startswith(_ON_TABLES) for x in nodes)
        if delivery.kind != TEST:
            self._settings = delivery.settings
        if program:
            self._updating = programs.attributes_for_updates(self._built.resolved)
            self._for_python[key] = programs.attributes_for_python(program)
        self.use_sharded_variables()

    def set_for_python(self, changes: PythonChanges) -> None:
        """Applies callbacks' changes to the objects that the steps' Python functions read."""
        for key, values in changes.items():
            self._for_python[key].set(values)

    def use_sharded_variables(self) -> None:
        """Points the steps at the sharded variables, so that the whole ones can be freed.

        Raises if a step needs the whole value of a sharded variable.
        """
        now = {number: copies.backing(each) for number, each in self._wrappers.items()}
        new = {id(self._shared[number]): each for number, each in now.items()}
        storages = {id(copies.backing(x)): sharding.of(x) for x in self._wrappers.values()}
        for program in filter(None, self._programs.values()):
            program.resources = [new.get(id(each), each) for each in program.resources]
            for number in program.used_whole():
                if storage := storages.get(id(program.resources[number])):
                    raise storage.refusal()
        self._shared.update(now)

    def forget(self, kind: StepKind) -> None:
        """Drops the traces of one kind of step."""
        self._programs = {key: x for key, x in self._programs.items() if key[1] != kind}

    def reset_python_metrics(self) -> None:
        """Resets the metrics that Python functions hold, which may keep state in Python."""
        with copies.as_plain_variables(self._built.all_variables, 0):
            for each in self._shared.values():
                if isinstance(each, keras.Metric):
                    each.reset_state()

    def updates_as_traced(self) -> contextlib.AbstractContextManager[None]:
        """Gives optimizers and constraints the attributes of the caller's trace, for the block.

        A worker traces the optimizers' updates itself, and must see the same values.
        """
        return self._updating.set_to(self._settings)

    @contextlib.contextmanager
    def tables_in_use(self) -> Iterator[None]:
        """Loads mutable tables from their variables before a run, and stores them back after it."""
        for table in self._tables:
            table.load()
        yield
        if self._writes_tables:
            for table in self._tables:
                table.store()
