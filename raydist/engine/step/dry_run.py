"""Tries custom steps once, to find the variables that they make and that each optimizer updates."""

from raydist.engine.comm import copies
from raydist.engine.inputs.staging import Staged
from raydist.engine.model import build
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.resolved import unique
from raydist.engine.sharding import slots
from raydist.engine.step.loop import DefaultLoop, build_loop
from raydist.engine.step.microbatches import Microbatches
from raydist.engine.step.update import Updater


def dry_run(built: BuiltModel, updater: Updater, staged: Staged, *, training: bool) -> None:
    """It changes no variable. All workers must do this together, since an eager step really runs."""
    spec, optimizers = built.resolved.spec, built.resolved.optimizers.values()
    if not (built.resolved.custom_step(training=training) or (spec.loss_fn and spec.metrics)):
        return
    microbatches = Microbatches(built, staged.reader, training, guarded=False)
    updater.recorded = []
    if built.eager:
        with copies.restoring(built.all_variables):
            DefaultLoop(microbatches, updater, traced=False).run(staged.rows, 0, 1, 0)
    used = [optimizer for optimizer, _ in updater.recorded]
    is_missed = any(not optimizer.built and optimizer not in used for optimizer in optimizers)
    # Tracing also reaches the branches that a first step doesn't take.
    if not built.eager or (training and is_missed):
        build_loop(microbatches, updater, int(staged.slices.sizes[0, 0, 0]), traced=True)
    with build.building(built.factory), built.replicas.scope(), slots.deferring(built.replicas):
        for optimizer in optimizers:
            given = (weights for caller, weights in updater.recorded if caller is optimizer)
            weights = unique(weight for some in given for weight in some)
            built.trained += weights
            if weights and not optimizer.built:
                optimizer.build(weights)
    updater.recorded = None
    built.collect_variables()
    built.metrics.reset()
