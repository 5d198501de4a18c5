"""Packs a `Program` for workers, with the user's code that runs beside its graph."""

import dataclasses
import functools
import io
import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.compat import optimizer_compat
from raydist.engine.model import reachable
from raydist.engine.model.attributes import Attributes
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.partition.python_calls import PythonCall
from raydist.engine.shipping import resources, summaries
from raydist.engine.shipping.packing import Packed, Packer, Shared
from raydist.engine.step.program import Program
from raydist.engine.types import Function


def updating_code(resolved: ResolvedSpec) -> dict[str, object]:
    """Returns the optimizers and constraints that a worker calls, by their names in errors."""
    found = {f"The optimizer {x.name!r}": x for x in resolved.optimizers.values()}
    for at, weight in enumerate(resolved.model.weights):
        if weight.constraint:
            found[f"The constraint of weight {at}, {weight.name!r},"] = weight.constraint
    return found


def attributes_for_updates(resolved: ResolvedSpec) -> Attributes:
    """Returns the plain attributes of all objects that the optimizers and constraints can reach."""
    reached = reachable.find({"code": list(updating_code(resolved).values())})
    # The weights' flags decide which gradients the graph has, and nothing about an update.
    reached.paths.clear()
    return Attributes(lambda: reached)


def attributes_for_python(program: Program) -> Attributes:
    """Returns the plain attributes of all objects that the step's Python functions can reach."""
    calls = [node.fn for node in program.graph.walk() if isinstance(node.fn, PythonCall)]
    reached = reachable.find({"code": [call.function for call in calls]})
    attributes = Attributes(lambda: reached)
    attributes.mark_built()
    return attributes


def pack(program: Program, packer: Packer, updating: Mapping[str, object]) -> Packed:
    """Returns the payload of a `Program`.

    The graphs are plain data, which the standard pickler takes far more quickly. Only the objects
    that they refer to go through the `packer`.

    Args:
        updating: What `updating_code` returns.
    """
    graph = program.graph
    resources.inline_assets(graph)
    writers = summaries.divert(graph, program.resources)
    packer.writers |= {id(program.resources[at]): program.resources[at] for at in writers}
    calls = {node.fn: node for node in graph.walk() if isinstance(node.fn, PythonCall)}
    numbers = {id(call): number for number, call in enumerate(calls)}

    class Pickler(pickle.Pickler):
        """Leaves out the Python functions, which go through the `packer`."""

        def persistent_id(self, obj: object) -> int | None:
            return numbers.get(id(obj))

    stream = io.BytesIO()
    Pickler(stream, 5).dump(dataclasses.replace(program, resources=[], updates=[]))
    code: dict[str, object] = {
        f"The Python function {_name(call.function)} ({node.line or node.name})": call.function
        for call, node in calls.items()
    }
    if program.updates:
        code |= updating
    libraries = resources.op_libraries({node.op for node in graph.walk() if node.definition})
    objects = (
        libraries,
        list(calls),
        _owners(program, writers),
        program.updates,
        _replaceable(program),
    )
    return functools.partial(_open, stream.getvalue(), packer.pack(objects, code))


def _replaceable(program: Program) -> list[tuple[Function, object, object]]:
    """Returns a setter, an owner and a value for each learning rate schedule and constraint.

    A callback may have replaced those since the worker got their owners.
    """
    found: list[tuple[Function, object, object]] = []
    for optimizer, weights in program.updates:
        found += [
            (optimizer_compat.set_learning_rate_source, x, optimizer_compat.learning_rate_source(x))
            for x in optimizer_compat.leaves(optimizer)
        ]
        found += [(_constrain, x, x.constraint) for x in weights if isinstance(x, keras.Variable)]
    return found


def _constrain(weight: keras.Variable, constraint: object) -> None:
    weight.constraint = constraint


def _name(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))


def _owners(program: Program, left_out: Collection[int]) -> list[object]:
    """Returns what to pickle for each resource, and `None` for those `left_out`."""
    found: list[Any] = [None if at in left_out else x for at, x in enumerate(program.resources)]
    numbers = [at for at, each in enumerate(found) if not isinstance(each, tf.Variable | None)]
    for at, owner in zip(numbers, resources.owners_of([found[at] for at in numbers]), strict=True):
        found[at] = resources.sendable(owner, found[at], at, program.graph)
    return found


def _open(graphs: bytes, objects: Packed, shared: Shared) -> Program:
    calls: Sequence[PythonCall]
    _, calls, owners, updates, replaceable = objects(shared)
    for setter, owner, value in replaceable:
        setter(owner, value)

    class Unpickler(pickle.Unpickler):
        """Puts the Python functions back into the graphs."""

        def persistent_load(self, number: Any) -> PythonCall:
            return calls[int(number)]

    program: Program = Unpickler(io.BytesIO(graphs)).load()
    program.resources = list(map(resources.as_resource, owners))
    program.updates = updates
    return program
