"""Has Keras's Adam and SGD update a dense variable with TensorFlow's one kernel for that.

Those compute Keras's formulas, and need no compiling, which takes XLA seconds for a deep model.
"""

import contextlib
import functools
import math

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import optimizer_compat
from raydist.engine.types import Function, Gradient, Optimizer, Tensor, Variable


def exist_for(optimizer: Optimizer) -> bool:
    if "update_step" in vars(optimizer):
        return False
    if type(optimizer) is keras.optimizers.SGD:
        return isinstance(optimizer.momentum, float)
    if type(optimizer) not in (keras.optimizers.Adam, keras.optimizers.AdamW) or optimizer.amsgrad:
        return False
    # `_drift` is a correction of the first order, so it must be small.
    return all(
        isinstance(beta, float)
        and math.isclose(1 - float(np.float32(beta)), 1 - beta, rel_tol=2e-5)
        for beta in (optimizer.beta_1, optimizer.beta_2)
    )


def do_all_of(optimizer: Optimizer) -> bool:
    """Whether an update makes no other pass over the values, which XLA could fuse."""
    others = ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "use_ema")
    return exist_for(optimizer) and not any(getattr(optimizer, name) for name in others)


def _scalar(value: Tensor) -> Tensor:
    return tf.reshape(tf.cast(value, tf.float32), [])


def _drift(beta: float, step: Tensor) -> Tensor:
    """The kernel's average over Keras's, because it rounds beta before it takes it from 1."""
    rounded, exact = (tf.constant(x, tf.float64) for x in (float(np.float32(beta)), beta))
    return (1 - rounded**step) / (1 - exact**step)


def used_by(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    """For one update. The optimizer must see plain variables."""

    @functools.cache
    def scalars() -> dict[str, Tensor]:
        if isinstance(optimizer, keras.optimizers.SGD):
            return {"momentum": _scalar(optimizer.momentum), "use_nesterov": optimizer.nesterov}
        step = tf.cast(optimizer.iterations + 1, tf.float32)
        betas = {"beta1": _scalar(optimizer.beta_1), "beta2": _scalar(optimizer.beta_2)}
        powers = {f"{name}_power": tf.pow(beta, step) for name, beta in betas.items()}
        return {**betas, **powers, "epsilon": _scalar(optimizer.epsilon)}

    @functools.cache
    def correction() -> Tensor:
        step = tf.cast(optimizer.iterations + 1, tf.float64)
        return _scalar(tf.sqrt(_drift(optimizer.beta_2, step)) / _drift(optimizer.beta_1, step))

    def update_step(
        original: Function, gradient: Gradient, variable: Variable, learning_rate: Tensor
    ) -> None:
        if not isinstance(gradient, tf.Tensor) or {gradient.dtype, variable.dtype} != {tf.float32}:
            original(gradient, variable, learning_rate)
            return
        var = variable.handle
        rate = _scalar(learning_rate)
        slots = [slot.value.handle for slot in optimizer_compat.slots(optimizer, variable)]
        if len(slots) == 2:
            tf.raw_ops.ResourceApplyAdam(
                var=var, m=slots[0], v=slots[1], lr=rate * correction(), grad=gradient, **scalars()
            )
        elif slots:
            tf.raw_ops.ResourceApplyKerasMomentum(
                var=var, accum=slots[0], lr=rate, grad=gradient, **scalars()
            )
        else:
            tf.raw_ops.ResourceApplyGradientDescent(var=var, alpha=rate, delta=gradient)

    return optimizer_compat.patched_update_step(optimizer, update_step)
