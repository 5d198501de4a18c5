"""Same answer: on any number of workers, the weights and figures are those of plain Keras."""

import oracle
import pytest
from models import CASES, GRID, STEPS

import raydist

CORE = ["layers_momentum_uneven", "sparse_uneven", "noise_batch_norm_short", "worker_without_rows"]
assert set(GRID) >= set(CORE)


def runs(layout, workers, devices, names, marks=()):
    return [pytest.param(x, workers, devices, id=f"{layout}-{x}", marks=marks) for x in names]


OTHERS = [name for name in GRID if name not in CORE]
# Each case meets TensorFlow's collectives on the newest versions, and the ring on the oldest.
RUNS = [
    *runs("2_by_2", 2, 2, CORE),
    *runs("devices", 2, 2, OTHERS, pytest.mark.replicas),
    *runs("3_workers", 3, 1, CORE[::2], [pytest.mark.core, pytest.mark.slow]),
    *runs("3_workers", 3, 1, CORE[1::2], pytest.mark.core),
    *runs("2_workers", 2, 1, OTHERS, pytest.mark.oldest),
    *runs("1_worker", 1, 1, CORE),
]


@pytest.mark.parametrize(("name", "workers", "devices"), RUNS)
def test_matches_keras(make_trainer, warnings_logged, name, workers, devices):
    oracle.assert_matches_keras(make_trainer, name, workers, devices)
    assert warnings_logged() == []


@pytest.mark.replicas
@pytest.mark.parametrize(("name", "workers"), [("augmented", 2), ("coupled_compute_loss", 3)])
def test_more_that_depends_on_the_whole_batch(make_trainer, warnings_logged, name, workers):
    """test_gpu_step has further ones."""
    oracle.assert_matches_keras(make_trainer, name, workers)
    assert warnings_logged() == []


@pytest.mark.parametrize(
    "name",
    ["worker_without_rows", pytest.param("noise_batch_norm_short", marks=pytest.mark.replicas)],
)
@pytest.mark.group(2, 2)
def test_eager_matches_keras(make_trainer, name):
    """Two epochs have each kind of batch twice, and an eager step takes up to a second."""
    oracle.assert_matches_keras(make_trainer, name, 2, 2, steps=10, eager=True)


@pytest.mark.parametrize("name", ["masked_weighted", "sparse_uneven", "batch_of_one"])
def test_xla_for_the_whole_step_matches_keras(make_trainer, name):
    def compiled():
        model = CASES[name].model_fn()
        model.jit_compile = True
        assert model.jit_compile
        return model

    def make(_, *args, **options):
        return make_trainer(compiled, *args, **options)

    oracle.assert_matches_keras(make, name, 2)


@pytest.mark.parametrize(("workers", "devices"), [(3, 1), (2, 2)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_gradients_round_the_result_and_no_more(
    make_trainer, warnings_logged, dtype, workers, devices
):
    case, config = CASES["sparse_momentum_short"], raydist.Config(gradient_dtype=dtype)
    trainer = make_trainer(case.model_fn, workers, devices=devices, config=config)
    trainer.train(case.input(), max_steps=STEPS)
    is_widened = (dtype, devices) == ("bfloat16", 2)
    assert ["saves no bytes" in each for each in warnings_logged()] == [True] * is_widened
    wanted = oracle.expected("sparse_momentum_short").weights
    oracle.assert_weights(trainer.variables(), wanted, atol=1e-2)
    with pytest.raises(AssertionError):
        oracle.assert_weights(trainer.variables(), wanted, atol=1e-6)
