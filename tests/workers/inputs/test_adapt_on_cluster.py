"""`adapt` on the cluster gives the state that it gives here, and its layers train on workers."""

import os
import signal

import adapt_cases as cases
import numpy as np
import pyarrow as pa
import pytest
import ray
from adapt_cases import adapted, layers, state
from shared_workers import scaling_of

import raydist
from raydist.data import local
from raydist.runtime import connection

DATA = cases.rows()


@pytest.fixture(autouse=True)
def nothing_is_small(make_trainer, monkeypatch):
    cases.in_small_tasks(monkeypatch, 200)
    monkeypatch.setattr(local, "SMALL_BYTES", 0)
    connection.connect()


@pytest.fixture
def no_free_cpu():
    """Reserves all CPUs that the shared workers leave, as idle workers may."""
    free = ray.available_resources().get("CPU", 0)
    group = ray.util.placement_group([{"CPU": int(free)}])
    assert group.wait(30)
    yield
    ray.util.remove_placement_group(group)


@pytest.mark.core
def test_the_state_is_the_same_on_any_number_of_workers(tmp_path, no_free_cpu):
    path = cases.written(tmp_path, DATA)
    spaces = [adapted(cases.space(with_text=False), path, scaling_of(n)) for n in (0, 1, 2)]
    assert state(spaces[0]) == state(spaces[1]) == state(spaces[2])
    cases.assert_as_keras(spaces[2], cases.space_by_keras(DATA, with_text=False), DATA)


def test_a_killed_task_changes_nothing(tmp_path):
    driver, killed = os.getpid(), tmp_path / "killed"

    def dying(batch, rng):
        if os.getpid() != driver and 300 in batch["row"] and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch | {"age": batch["age"] + rng.normal(size=len(batch["age"]))}

    path = cases.written(tmp_path, DATA | {"row": np.arange(600)})
    ours, alone = (
        adapted(cases.space(with_text=False), path, scaling_of(n), transform=dying, batch_size=50)
        for n in (2, 0)
    )
    assert killed.exists()
    assert state(ours) == state(alone)


def test_datasets_streams_and_an_input_fn_give_the_same_state():
    def input_fn():
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices(DATA).batch(200)

    table = pa.table(DATA)
    dataset = ray.data.from_blocks([table[:130], table[130:]])
    expected = state(adapted(cases.space(with_text=False), DATA))
    for source, stream in (dataset, False), (dataset, True), (input_fn, False), (DATA, False):
        ours = adapted(cases.space(with_text=False), source, scaling_of(2), stream=stream)
        assert state(ours) == expected


def test_tasks_run_the_users_own_standardize():
    driver = os.getpid()

    def marked(texts):
        return texts + (" here" if os.getpid() == driver else " there")

    ours = layers.TextVectorization(standardize=marked, ngrams=2, output_mode="tf_idf")
    theirs = layers.TextVectorization(standardize=None, ngrams=2, output_mode="tf_idf")
    theirs.adapt(np.char.add(DATA["text"], " there"))
    cases.assert_as_keras(adapted(ours, DATA, scaling_of(1), features="text"), theirs)


def test_a_feature_space_trains_on_workers_and_resumes_here(make_trainer, monkeypatch):
    """It comes in params, then as a global that the script has set, and then in a closure."""
    train = raydist.Input(DATA, label="y", batch_size=200)
    space = adapted(cases.space(), DATA)
    make_trainer(cases.on_space, 2, params=space).train(train, epochs=1)
    monkeypatch.setattr(cases, "SPACE", adapted(cases.space(), DATA))
    make_trainer(cases.on_global_space, 2).train(train, epochs=2)
    last = adapted(cases.space(), DATA)
    trainer = make_trainer(lambda: cases.on_space(last))
    trainer.train(train, epochs=3)
    theirs = cases.trained_by_keras(cases.on_space(space), DATA, 3)
    for ours, expected in zip(
        trainer.load_model().get_weights(), theirs.get_weights(), strict=True
    ):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
