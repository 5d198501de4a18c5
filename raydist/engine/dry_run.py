"""Tries custom steps once, to find the variables that they make and that each optimizer updates."""

import tensorflow as tf

from raydist.engine.model import build as models
from raydist.engine.model import variables
from raydist.engine.model.built import BuiltModel
from raydist.engine.step.loop import Loop
from raydist.engine.step.microbatches import Parts, Reader, Rows
from raydist.engine.step.tpu import StaticLoop
from raydist.messages import ModelFactory


def rehearse(
    factory: ModelFactory, net: BuiltModel, reader: Reader, rows: Rows, *, training: bool
) -> None:
    """It changes no variable. All workers must do this together, since an eager step really runs."""
    program, spec = net.program, net.program.spec
    if not (program.custom_step(training=training) or (spec.loss_fn and spec.metrics)):
        return
    parts = Parts(net, reader, training=training, guarded=False)
    net.rehearsed = []
    if net.eager:
        _run_and_undo(net, Loop(parts, traced=False), rows)
    used = [optimizer for optimizer, _ in net.rehearsed]
    # Tracing also reaches the branches that a first step doesn't take.
    if not net.eager or (
        training
        and any(not each.built and each not in used for each in program.optimizers.values())
    ):
        if net.replicas.is_static:
            StaticLoop(parts, int(rows.sizes[0, 0, 0]))
        else:
            Loop(parts, traced=True)
    with models.building(factory), net.replicas.scope():
        for optimizer in program.optimizers.values():
            weights = variables.unique(
                each for own, some in net.rehearsed if own is optimizer for each in some
            )
            net.trained += weights
            if weights and not optimizer.built:
                optimizer.build(weights)
    net.rehearsed = None
    net.take_stock()
    net.metrics.reset()


def _run_and_undo(net: BuiltModel, loop: Loop, rows: Rows) -> None:
    replicas = net.replicas
    copies = [
        replicas.copy(each, index) for each in net.everything for index in range(replicas.local)
    ]
    before = [copy.read_value() for copy in copies]
    loop.run(rows, tf.constant(0), tf.constant(1), tf.constant(0, tf.int64))
    for copy, value in zip(copies, before, strict=True):
        copy.assign(value)
