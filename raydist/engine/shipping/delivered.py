"""`Delivered`: the traced steps that one worker has from the caller of `fit`."""

import contextlib
import dataclasses
from collections.abc import Iterator

import keras

from raydist.engine.comm import copies
from raydist.engine.model.attributes import Attributes, AttributeValues
from raydist.engine.model.built import BuiltModel
from raydist.engine.sharding import variable as sharding
from raydist.engine.shipping import captured, programs
from raydist.engine.shipping.model_replica import ModelReplica
from raydist.engine.shipping.packing import Packed, Shared
from raydist.engine.step.program import BatchForm, Program
from raydist.engine.types import Variable
from raydist.messages import NotTracedError, TraceWanted

_ON_TABLES = "LookupTable", "python"

PythonChanges = dict[tuple[BatchForm, bool], AttributeValues]
"""By traced step, the attributes that callbacks have changed of what its Python functions read."""


@dataclasses.dataclass(frozen=True)
class Delivery:
    """The caller's answer to a `TraceWanted`.

    Attributes:
        program: Is `None` if tracing has raised an error, which the caller keeps.
        settings: The plain attributes of the optimizers and constraints, as the step was traced.
    """

    form: BatchForm
    training: bool
    program: Packed | None
    settings: AttributeValues


class Delivered:
    """A `Trace` that traces nothing. For a step that it lacks, it ends the worker's call to ask."""

    def __init__(self, built: BuiltModel) -> None:
        self._built = built
        resolved = built.resolved
        self._shared = Shared()
        self._tables = captured.tables_of(resolved.model)
        self._wrappers: dict[int, Variable] = {}
        if isinstance(resolved, ModelReplica):
            self._shared = resolved.shared
            self._tables = resolved.tables
            self._wrappers = resolved.wrappers
        self._writes_tables = False
        self._updating = programs.attributes_for_updates(resolved)
        self._settings = AttributeValues()
        self._for_python: dict[tuple[BatchForm, bool], Attributes] = {}
        self._programs: dict[tuple[BatchForm, bool], Program | None] = {}

    def __call__(self, form: BatchForm, training: bool) -> Program:
        if (form, training) not in self._programs:
            raise TraceWanted(form, training)
        if program := self._programs[form, training]:
            return program
        raise NotTracedError(form, training)

    def add(self, delivery: Delivery) -> None:
        with self._built.replicas.scope():
            program = delivery.program(self._shared) if delivery.program else None
        self._programs[delivery.form, delivery.training] = program
        nodes = program.graph.walk() if program and self._tables else ()
        self._writes_tables |= any(x.writes and x.op.startswith(_ON_TABLES) for x in nodes)
        self._settings = delivery.settings if delivery.training else self._settings
        if program:
            self._updating = programs.attributes_for_updates(self._built.resolved)
            self._for_python[delivery.form, delivery.training] = programs.attributes_for_python(
                program
            )
        self.follow_sharding()

    def set_for_python(self, changes: PythonChanges) -> None:
        for key, values in changes.items():
            self._for_python[key].set(values)

    def follow_sharding(self) -> None:
        """Lets go of each whole variable that has been sharded, and refuses a step that needs it."""
        now = {number: copies.backing(each) for number, each in self._wrappers.items()}
        new = {id(self._shared[number]): each for number, each in now.items()}
        keepers = {id(copies.backing(x)): sharding.of(x) for x in self._wrappers.values()}
        for program in filter(None, self._programs.values()):
            program.resources = [new.get(id(each), each) for each in program.resources]
            for number in program.used_whole():
                if keeper := keepers.get(id(program.resources[number])):
                    raise keeper.refusal()
        self._shared.update(now)

    def forget(self, training: bool) -> None:
        self._programs = {key: x for key, x in self._programs.items() if key[1] != training}

    def reset_held_metrics(self) -> None:
        """A metric that a Python function holds may keep some of its state in Python."""
        with copies.alone(self._built.all_variables, 0):
            for each in self._shared.values():
                if isinstance(each, keras.Metric):
                    each.reset_state()

    def updates_as_traced(self) -> contextlib.AbstractContextManager[None]:
        """A worker traces the optimizers' updates itself, and must see what the caller's trace would."""
        return self._updating.set_to(self._settings)

    @contextlib.contextmanager
    def tables_in_use(self) -> Iterator[None]:
        """Between runs, a mutable table's contents are those of its variable."""
        for table in self._tables:
            table.load()
        yield
        for table in self._tables if self._writes_tables else ():
            table.store()
