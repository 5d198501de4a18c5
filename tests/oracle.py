"""The oracle: plain Keras in one process, on the same initial weights and global batches."""

import dataclasses
import functools

import keras
import numpy as np
from models import CASES, STEPS


@dataclasses.dataclass(frozen=True)
class Expected:
    weights: list
    epochs: list
    scores: dict


def build(model_fn, seed=0):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    return model_fn()


def arrays(case, model):
    """What a Keras user would pass as `x`, `y` and `sample_weight`."""
    columns = case.columns()
    x = {name: columns[name] for name in case.features}
    if len(x) == 1:
        return x[case.features[0]], columns[case.label], columns.get(case.weight)
    if not isinstance(case.label, dict):
        return x, columns[case.label], None
    y = {output: columns[name] for output, name in case.label.items()}
    names = case.weight if isinstance(case.weight, dict) else dict.fromkeys(y, case.weight)
    w = {output: columns.get(names.get(output), np.ones(case.rows, "float32")) for output in y}
    if isinstance(model.output, list):
        return list(x.values()), list(y.values()), list(w.values())
    return x, y, w


@functools.cache
def expected(name):
    case = CASES[name]
    model = build(case.model_fn)
    model.run_eagerly = case.eager_oracle
    x, y, w = arrays(case, model)
    options = {"batch_size": case.batch_size, "verbose": 0}
    epochs = STEPS // -(-case.rows // case.batch_size)
    history = model.fit(
        x,
        y,
        sample_weight=w,
        class_weight=case.class_weight,
        epochs=epochs,
        shuffle=False,
        **options,
    ).history
    assert int(model.optimizer.variables[0]) == STEPS
    if case.class_weight:
        w = np.array([case.class_weight[each] for each in y], "float32")
    return Expected(
        model.get_weights(),
        [{key: values[epoch] for key, values in history.items()} for epoch in range(epochs)],
        model.evaluate(x, y, sample_weight=w, return_dict=True, **options),
    )


def assert_weights(actual, wanted, atol=1e-5):
    actual = list(actual.values()) if isinstance(actual, dict) else actual
    for ours, theirs in zip(actual, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, equal_nan=False)


def assert_same_bits(one, other):
    assert list(one) == list(other)
    assert_weights(one, list(other.values()), atol=0)
