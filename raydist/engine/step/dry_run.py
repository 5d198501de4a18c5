"""Tries a custom step once, to find the variables that it makes and that each optimizer updates."""

from raydist.engine.comm import copies
from raydist.engine.inputs.staging import Staged
from raydist.engine.model import build
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.resolved import unique
from raydist.engine.sharding import slots
from raydist.engine.step import forms
from raydist.engine.step.loop_cache import LoopCache
from raydist.engine.step.program import Trace
from raydist.engine.step.tracing import AsksForReplicaError
from raydist.engine.step.unpartitioned.whole_batch import Updates
from raydist.messages import TEST, TRAIN


def dry_run(
    built: BuiltModel, trace: Trace, loops: LoopCache, staged: Staged, *, training: bool
) -> None:
    """Builds the metrics and optimizers that a custom step uses, and changes no variable.

    All workers must call this together, since an eager step really runs.
    """
    spec = built.resolved.spec
    optimizers = built.resolved.optimizers.values()
    has_unbuilt = spec.loss_fn and not all(metric.variables for metric in spec.metrics)
    if not (built.resolved.custom_step(training=training) or has_unbuilt):
        return
    updates = Updates()
    if built.eager:
        with copies.restoring(built.all_variables):
            loops.recording_loop(staged, training, updates, eager=True).run(staged.rows, 0, 1, 0)
    used = [optimizer for optimizer, _ in updates]
    is_missed = any(not optimizer.built and optimizer not in used for optimizer in optimizers)
    # Tracing also reaches the branches that a first step doesn't take.
    if not built.eager or (training and is_missed):
        try:
            updates += _traced_updates(built, trace, staged, training)
        except AsksForReplicaError:
            loops.recording_loop(staged, training, updates, eager=False)
    with build.building(built.factory), built.replicas.scope(), slots.deferring(built.replicas):
        for optimizer in optimizers:
            weights = unique(w for caller, some in updates if caller is optimizer for w in some)
            built.trained += weights
            if weights and not optimizer.built:
                optimizer.build(weights)
    built.collect_variables()
    built.metrics.reset()


def _traced_updates(built: BuiltModel, trace: Trace, staged: Staged, training: bool) -> Updates:
    """Traces the step, and returns the optimizer calls that it makes."""
    form = forms.form_of(staged.reader, with_features=True)
    kind = TRAIN if training else TEST
    with built.replicas.scope():
        try:
            return trace(form, kind).updates
        except (TypeError, ValueError):
            # The step's code may need the number of rows.
            return trace(forms.with_rows(form, built.example.batch_rows), kind).updates
