"""A job that a release wrote goes on, and ends as it would have then."""

import shutil

import keras
import numpy as np
import oracle
import pytest
import released
from processes import contents
from shared_workers import scaling_of

import raydist
from raydist.fitting import earlier_calls

RELEASE, LAST_RELEASE = released.FIXTURES / "97eee84", released.FIXTURES / "27ad809"


@pytest.mark.parametrize("name", [name for name in released.PROGRAMS if name != "parquet"])
@pytest.mark.core
def test_a_released_job_ends_as_the_release_ended_it(make_trainer, tmp_path, warnings_logged, name):
    program, end = released.PROGRAMS[name], released.ends("97eee84")[name]
    shutil.copytree(RELEASE / "jobs" / name, tmp_path / "job")
    trainer = make_trainer(program.model_fn, program.workers)
    result = program.train(trainer, RELEASE / "data")
    assert (result.step, len(result.history)) == (end["step"], end["step"] - program.stop)
    assert result.metrics == pytest.approx(end["metrics"], abs=1e-5)
    oracle.assert_weights(trainer.variables(), end["weights"])
    assert not [each for each in warnings_logged() if "starts again" in each]


@pytest.fixture
def run_again(make_trainer, tmp_path, monkeypatch):
    """Runs a script on a copy of its stored job, checks how it ends, and returns its new steps."""
    monkeypatch.setattr(earlier_calls, "_finished", {})

    def run(state, name, workers):
        job = shutil.copytree(LAST_RELEASE / state / name, tmp_path / "job")
        end, watch = released.ends("27ad809")[name], released.Watch()
        script = released.SCRIPTS[name]
        weights, figures = script.run(job, scaling=scaling_of(workers), hooks=[watch])
        oracle.assert_weights(weights, end["weights"], atol=0 if state == "finished" else 1e-5)
        assert figures == {key: oracle.close(each) for key, each in end["figures"].items()}
        return watch.steps

    return run


def alone(name):
    return pytest.param(name, 0, marks=[pytest.mark.local, pytest.mark.core])


def on_workers(name):
    return pytest.param(name, 2, marks=pytest.mark.core)


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        # Not `core`, which also runs on the oldest Keras: that shuffles arrays in another way.
        ("fit", 2),
        *map(alone, ["fit-twice", "csv"]),
        *map(on_workers, ["input-fn", "stream", "sharded"]),
    ],
)
def test_a_script_that_was_stopped_takes_the_steps_it_had_left(
    run_again, warnings_logged, name, workers
):
    last_call = "fit-twice/fit-2" if name == "fit-twice" else name
    last_step = raydist.Job(LAST_RELEASE / "finished" / last_call).checkpoints[-1]
    steps = run_again("stopped", name, workers)
    assert steps == list(range(released.SCRIPTS[name].stop + 1, last_step + 1))
    assert [each for each in warnings_logged() if "starts again" in each] == []


@pytest.mark.parametrize(
    ("name", "workers"),
    [on_workers(name) if name == "stream" else alone(name) for name in released.SCRIPTS],
)
def test_a_script_that_was_finished_loads_and_trains_nothing(run_again, tmp_path, name, workers):
    def checkpoints(job):
        return {path: data for path, data in contents(job).items() if "step-" in path}

    assert run_again("finished", name, workers) == []
    assert checkpoints(tmp_path / "job") == checkpoints(LAST_RELEASE / "finished" / name) != {}


@pytest.mark.core
def test_a_format_1_job_with_dropout_keeps_its_state_and_rows(make_trainer, tmp_path):
    """Its checkpoint has no seed generators, so Keras is the oracle for the noise that follows."""
    program, batches = released.PROGRAMS["parquet"], []

    def note(batch, rng):
        batches.append((np.stack([batch["a"], batch["b"]], 1), batch["y"]))
        return batch

    noted = released.rows_of(RELEASE / "data/parquet", transform=note)
    make_trainer(program.model_fn, name="unbroken").train(noted, epochs=program.epochs)
    shutil.copytree(RELEASE / "jobs/parquet", tmp_path / "job")
    trainer = make_trainer(program.model_fn)
    trainer.export(tmp_path / "stored.keras")
    keras.utils.set_random_seed(0)
    model = program.model_fn()
    model.optimizer.build(model.trainable_weights)
    model.load_weights(tmp_path / "stored.keras")
    for x, y in batches[program.stop - 15 :]:
        model.train_on_batch(x, y)
    assert program.train(trainer, RELEASE / "data").step == 15
    oracle.assert_weights(trainer.variables(), model.get_weights())
