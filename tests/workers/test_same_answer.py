"""Promise 1: on any number of workers, the weights and figures are those of plain Keras."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
from models import CASES, STEPS

import raydist

# One of each kind. Every model on every layout would take CI ten minutes more.
VARIED = {
    "global_clipnorm",
    "accumulate",
    "regularizers",
    "masked_weighted",
    "two_heads_named",
    "sparse_uneven",
    "sync_batch_norm",
    "worker_without_rows",
}
assert set(CASES) >= VARIED

# (workers, devices on each, the mark of the varied models, that of the rest)
LAYOUTS = {
    "1_worker": (1, 1, pytest.mark.slow, pytest.mark.exhaustive),
    "2_workers": (2, 1, pytest.mark.oldest, pytest.mark.oldest),
    "3_workers": (3, 1, (), ()),
    "2_workers_2_devices": (2, 2, pytest.mark.slow, pytest.mark.exhaustive),
}
GRID = [
    pytest.param(name, *shape, id=f"{layout}-{name}", marks=varied if name in VARIED else rest)
    for layout, (*shape, varied, rest) in LAYOUTS.items()
    for name in CASES
]


def close(figures):
    """To 1e-5, and for a figure above 1 to as many digits: Keras adds them up in float32."""
    return pytest.approx(figures, abs=1e-5, rel=1e-6)


def epoch_figures(history):
    rows = history.to_pylist()
    for epoch in sorted({row["epoch"] for row in rows}):
        steps = [row for row in rows if row["epoch"] == epoch]
        loss = np.average([row["loss"] for row in steps], weights=[row["rows"] for row in steps])
        others = {
            name: value
            for name, value in steps[-1].items()
            if name not in ("step", "epoch", "rows")
        }
        yield {**others, "loss": loss}


def check(make_trainer, name, workers, devices=1, **config):
    case = CASES[name]
    config = raydist.Config(accumulate=case.accumulate, **config)
    with (
        ThreadPoolExecutor() as beside,
        make_trainer(case.model_fn, workers, devices=devices, config=config) as trainer,
    ):
        # Keras trains while the workers do. Without workers, both would share Keras's seed.
        reference = beside.submit(oracle.expected, name)
        if not workers:
            reference.result()
        result = trainer.train(case.input(), max_steps=STEPS)
        weights, scores = trainer.variables(), trainer.evaluate(case.input())
    expected = reference.result()
    oracle.assert_weights(weights, expected.weights)
    assert result.metrics == close(expected.epochs[-1])
    assert list(epoch_figures(result.history)) == [close(each) for each in expected.epochs]
    assert scores == close({**expected.scores, "step": STEPS, "rows": case.rows})


@pytest.mark.parametrize(("name", "workers", "devices"), GRID)
def test_matches_keras(make_trainer, warnings_logged, name, workers, devices):
    check(make_trainer, name, workers, devices)
    assert warnings_logged() == []


@pytest.mark.parametrize(
    "name", ["ema", "accumulate_masked_short", "sparse_uneven", "sync_batch_norm"]
)
def test_the_mode_without_ray_matches_keras(make_trainer, name):
    check(make_trainer, name, 0)


@pytest.mark.parametrize(
    ("name", "workers", "devices"),
    [
        ("accumulate_masked_short", 0, 1),
        ("worker_without_rows", 0, 1),
        pytest.param("accumulate_masked_short", 2, 2, marks=pytest.mark.exhaustive),
        pytest.param("worker_without_rows", 2, 2, marks=pytest.mark.slow),
    ],
)
def test_eager_matches_keras(make_trainer, name, workers, devices):
    check(make_trainer, name, workers, devices, eager=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked_weighted", "sparse_uneven", "batch_of_one"])
def test_xla_for_the_whole_step_matches_keras(make_trainer, name):
    def compiled():
        model = CASES[name].model_fn()
        model.jit_compile = True
        assert model.jit_compile
        return model

    def make(_, *args, **options):
        return make_trainer(compiled, *args, **options)

    check(make, name, 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_gradients_round_the_result_and_no_more(make_trainer, dtype):
    case = CASES["sparse_momentum_short"]
    trainer = make_trainer(case.model_fn, 3, config=raydist.Config(gradient_dtype=dtype))
    trainer.train(case.input(), max_steps=STEPS)
    wanted = oracle.expected("sparse_momentum_short").weights
    oracle.assert_weights(trainer.variables(), wanted, atol=1e-2)
    with pytest.raises(AssertionError):
        oracle.assert_weights(trainer.variables(), wanted, atol=1e-6)
