"""In a step that runs on each replica, one's noise costs the same, however many other replicas there are."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from raydist.engine.compat import replica_compat
from raydist.engine.step.unpartitioned import noise

DRAWS = {
    "dropout": lambda x: keras.random.dropout(x, 0.5, seed=1),
    "uniform": lambda x: keras.random.uniform(x.shape, seed=1),
    "normal": lambda x: keras.random.normal(x.shape, seed=1),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("replicas", [2, 256])
def test_the_last_replica_draws_only_its_own_rows(name, replicas):
    rows, total = 3, 3 * replicas
    shaped = functools.partial(noise.shaped, noise.RowRange(total - rows, rows, total))

    @tf.function(autograph=False)
    def share():
        with replica_compat.patched_draws(shaped, None, None):
            ours = DRAWS[name](tf.ones((rows, 7)))
        ops = tf.compat.v1.get_default_graph().get_operations()
        draws = [op for op in ops if op.type.startswith(("StatelessRandomU", "StatelessRandomN"))]
        return ours, [tf.size(op.outputs[0]) for op in draws]

    ours, sizes = share()
    # The generator makes four values at a time.
    assert list(map(int, sizes)) == [rows * 7 + 4]
    np.testing.assert_array_equal(ours, DRAWS[name](tf.ones((total, 7)))[-rows:])
