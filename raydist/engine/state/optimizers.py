"""Keeps an optimizer's first state true to the weights that training starts from."""

import numpy as np
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import optimizer_compat
from raydist.engine.model.built import BuiltModel
from raydist.engine.sharding import slots
from raydist.engine.types import Array, Optimizer, Variable
from raydist.errors import ModelError


def initial_slots(built: BuiltModel, optimizer: Optimizer) -> list[tuple[Variable, Array]]:
    """Each slot of a built optimizer, with the value that building it now would give."""
    kind = type(optimizer_compat.inner_optimizer(optimizer))
    # Keras's others start from constants, and a twin takes as much memory as the optimizer.
    is_constant = kind.__module__.startswith("keras.") and "ScheduleFree" not in kind.__name__
    if is_constant or not optimizer.built:
        return []
    values = map(np.asarray, copies.read(optimizer.variables))
    with copies.alone(built.all_variables, 0), tf.device("CPU:0"), slots.deferring(built.replicas):
        try:
            twin = type(optimizer).from_config(optimizer.get_config())
            twin.build(optimizer_compat.optimized(optimizer))
            return [
                (ours, theirs.numpy())
                for ours, theirs in zip(optimizer.variables, twin.variables, strict=True)
                if len(ours.shape) and not slots.is_untouched(theirs)
            ]
        except (TypeError, ValueError, NotImplementedError) as error:
            if any(slot.size and (slot != slot.flat[0]).any() for slot in values):
                raise ModelError(
                    f"The optimizer {optimizer.name!r} seems to start from the weights, which have "
                    "changed since it was built. Give it a get_config that has all its arguments, "
                    f"so that it can be built again: {error}"
                ) from None
    return []
