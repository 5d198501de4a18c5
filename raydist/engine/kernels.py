"""Has Keras's Adam and SGD update a dense variable with TensorFlow's one kernel for that.

Those compute Keras's formulas, and need no compiling, which takes XLA seconds for a deep model.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine import keras_private


def exist_for(optimizer: Any) -> bool:
    if "update_step" in vars(optimizer):
        return False
    if type(optimizer) is keras.optimizers.SGD:
        return isinstance(optimizer.momentum, float)
    if type(optimizer) not in (keras.optimizers.Adam, keras.optimizers.AdamW) or optimizer.amsgrad:
        return False
    # The kernel rounds beta before it takes it from 1, which would show if it were very near 1.
    return all(
        isinstance(beta, float)
        and math.isclose(1 - float(np.float32(beta)), 1 - beta, rel_tol=2e-5)
        for beta in (optimizer.beta_1, optimizer.beta_2)
    )


def do_all_of(optimizer: Any) -> bool:
    """Whether an update makes no other pass over the values, which XLA could fuse."""
    others = ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "use_ema")
    return exist_for(optimizer) and not any(getattr(optimizer, name) for name in others)


@contextlib.contextmanager
def used_by(optimizer: Any) -> Iterator[None]:
    """For one update. The optimizer must see plain variables."""
    original = optimizer.update_step

    @functools.cache
    def scalars() -> dict[str, Any]:
        if isinstance(optimizer, keras.optimizers.SGD):
            return {"momentum": tf.constant(optimizer.momentum)}
        step = tf.cast(optimizer.iterations + 1, tf.float32)
        betas = {"beta1": tf.constant(optimizer.beta_1), "beta2": tf.constant(optimizer.beta_2)}
        powers = {f"{name}_power": tf.pow(beta, step) for name, beta in betas.items()}
        return {**betas, **powers, "epsilon": tf.constant(optimizer.epsilon, tf.float32)}

    def update_step(gradient: Any, variable: Any, learning_rate: Any) -> None:
        if not isinstance(gradient, tf.Tensor) or {gradient.dtype, variable.dtype} != {tf.float32}:
            original(gradient, variable, learning_rate)
            return
        own, rate = variable.handle, tf.cast(learning_rate, tf.float32)
        slots = [each.value.handle for each in keras_private.slots(optimizer, variable)]
        if len(slots) == 2:
            tf.raw_ops.ResourceApplyAdam(
                var=own, m=slots[0], v=slots[1], lr=rate, grad=gradient, **scalars()
            )
        elif slots:
            tf.raw_ops.ResourceApplyKerasMomentum(
                var=own,
                accum=slots[0],
                lr=rate,
                grad=gradient,
                use_nesterov=optimizer.nesterov,
                **scalars(),
            )
        else:
            tf.raw_ops.ResourceApplyGradientDescent(var=own, alpha=rate, delta=gradient)

    vars(optimizer)["update_step"] = update_step
    try:
        yield
    finally:
        del vars(optimizer)["update_step"]
