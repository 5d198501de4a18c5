"""Packs a `Program` for workers, with the user's code that runs beside its graph."""

import dataclasses
import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.partition.python_calls import PythonCall
from raydist.engine.shipping import resources
from raydist.engine.shipping.parcels import Packer, Parcel, Shared
from raydist.engine.step.program import Program


def updating_code(resolved: ResolvedSpec) -> dict[str, object]:
    """Returns the user's objects that a worker calls to update weights, by what an error calls each."""
    found = {f"The optimizer {x.name!r}": x for x in resolved.optimizers.values()}
    for at, weight in enumerate(resolved.model.weights):
        if weight.constraint:
            found[f"The constraint of weight {at}, {weight.name!r},"] = weight.constraint
    return found


def pack(program: Program, packer: Packer) -> Parcel:
    """Most of a graph is plain data, which the usual pickler takes far more quickly."""
    graph = program.graph
    resources.inline_assets(graph)
    calls = {node.fn: node for node in graph.walk() if isinstance(node.fn, PythonCall)}
    numbers = {id(call): number for number, call in enumerate(calls)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: object) -> int | None:
            return numbers.get(id(obj))

    Pickler(stream := io.BytesIO(), 5).dump(dataclasses.replace(program, resources=[], updates=[]))
    code: dict[str, object] = {
        f"The Python function {_name(call.function)} ({node.line or node.name})": call.function
        for call, node in calls.items()
    }
    libraries = resources.op_libraries({node.op for node in graph.walk() if node.definition})
    objects = libraries, list(calls), _owners(program), program.updates
    return functools.partial(_open, stream.getvalue(), packer.pack(objects, code))


def _name(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))


def _owners(program: Program) -> list[object]:
    found = list(program.resources)
    numbers = [at for at, each in enumerate(found) if not isinstance(each, tf.Variable)]
    for at, owner in zip(numbers, resources.owners_of([found[at] for at in numbers]), strict=True):
        found[at] = resources.sendable(owner, found[at], at, program.graph)
    return found


def _open(graphs: bytes, objects: Parcel, shared: Shared) -> Program:
    calls: Sequence[PythonCall]
    _, calls, owners, updates = objects(shared)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: Any) -> PythonCall:
            return calls[int(number)]

    program: Program = Unpickler(io.BytesIO(graphs)).load()
    program.resources, program.updates = list(map(resources.as_resource, owners)), updates
    return program
