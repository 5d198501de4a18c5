"""Checks that workers which have each traced a step will add up the same things.

Their Python may go another way in each process, as a loop over a `set` of names does.
"""

import zlib

import numpy as np
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.comm.communicator import current
from raydist.engine.model.built import BuiltModel
from raydist.engine.partition.graph import Graph, Value
from raydist.engine.step.program import Program
from raydist.errors import ModelError


def check(built: BuiltModel, program: Program, graph: Graph) -> None:
    """Takes the graph that each replica runs. All workers must call this together."""
    replicas = built.replicas
    if replicas.count == replicas.local or built.resolved.is_live:
        return
    sums = _sources_of_sums(built, program, graph)
    own = float(zlib.crc32(repr((program.names, [hex(each) for each in sums])).encode()))

    def of_all(_: int) -> tf.Tensor:
        return replicas.comm.all_reduce(tf.constant(own * np.eye(replicas.count)[current.id]))

    # TensorFlow warns of a strategy that is run eagerly.
    exchange = tf.function(lambda: replicas.run(of_all)[0], autograph=False)
    if np.ptp(exchange.get_concrete_function()()):
        raise ModelError(
            "The workers have traced the step in different orders, so they would add up different "
            "things. Make its code go the same way everywhere: sort the sets that it loops over."
        )


def _sources_of_sums(built: BuiltModel, program: Program, graph: Graph) -> list[int]:
    """Returns for each tensor that is summed a bit for each input and variable that it comes from."""
    listed = (copies.backing(each) for each in built.variables.by_key.values())
    bits = {id(each): 1 << at for at, each in enumerate(listed, len(graph.inputs))}
    sources: dict[Value, int] = {value: 1 << at for at, value in enumerate(graph.inputs)}
    found = []
    for node in graph.walk():
        own = (
            bits.get(id(program.resources[node.attrs["number"]]), 0) if node.op == "resource" else 0
        )
        for value in node.uses:
            own |= sources.get(value, 0)
        sources.update(dict.fromkeys(node.outputs, own))
        sources.update({value: own for body in node.bodies for value in body.inputs})
        if node.op in ("all_sum", "sum_now", "apply") and node.outputs:
            terms = [sources.get(value, 0) for value in node.inputs[-len(node.outputs) :]]
            sources.update(zip(node.outputs, terms, strict=True))
            found += terms
    return found
