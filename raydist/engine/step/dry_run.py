"""Traces custom steps once, to find the variables that they make and that each optimizer updates."""

from raydist.engine.inputs.staging import Staged
from raydist.engine.model import build
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.resolved import unique
from raydist.engine.sharding import slots
from raydist.engine.step import forms
from raydist.engine.step.program import Trace


def dry_run(built: BuiltModel, trace: Trace, staged: Staged, *, training: bool) -> None:
    """It changes no variable."""
    spec, optimizers = built.resolved.spec, built.resolved.optimizers.values()
    has_unbuilt = spec.loss_fn and not all(metric.variables for metric in spec.metrics)
    if not (built.resolved.custom_step(training=training) or has_unbuilt):
        return
    form = forms.form_of(staged.reader, with_features=True)
    with built.replicas.scope():
        try:
            updates = trace(form, training).updates
        except (TypeError, ValueError):
            # The step's code may need the number of rows.
            updates = trace(forms.with_rows(form, int(staged.slices.totals[0])), training).updates
    with build.building(built.factory), built.replicas.scope(), slots.deferring(built.replicas):
        for optimizer in optimizers:
            weights = unique(w for caller, some in updates if caller is optimizer for w in some)
            built.trained += weights
            if weights and not optimizer.built:
                optimizer.build(weights)
    built.collect_variables()
    built.metrics.reset()
