"""A failure changes nothing, and no hang is silent: real kills and freezes of real workers."""

import functools
import os
import re
import signal
import time

import keras
import models
import oracle
import psutil
import pytest
import tensorflow as tf
from faults import Faults, Trap
from probes import events_in
from processes import actors, eventually
from ray.train import ScalingConfig
from traps import claim, die_if, jitter

import raydist
from raydist import hooks

pytestmark = [pytest.mark.usefixtures("leaves_nothing"), pytest.mark.timeout(300)]
TWO = ScalingConfig(num_workers=2)


def trapped(params):
    rank = tf.distribute.get_strategy().cluster_resolver.task_id
    die_if(params / f"start-{rank}")

    def dawdle(training):
        die_if(params / f"{'step' if training else 'evaluation'}-{rank}")
        if claim(params / f"stuck-{rank}"):
            time.sleep(1000)
        if claim(params / f"slow-{rank}"):
            time.sleep(1.5)
        return True

    return models.regressor(
        lambda: keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 40)),
        hidden=lambda: [keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.3), Trap(dawdle)],
    )


def run(trainer, folder, *own, **options):
    options_of_rows = {"label": "value", "features": "x", "batch_size": 11}
    transform = functools.partial(jitter, folder)
    train = raydist.Input(
        models.table(60),
        shuffle=True,
        transform=transform,
        columns=["x", "value"],
        **options_of_rows,
    )
    valid = raydist.Input(models.table(20, seed=1), **options_of_rows)
    with trainer:
        result = trainer.train_and_evaluate(train, valid, epochs=6, hooks=own, **options)
    return result, trainer.variables()


@pytest.fixture(scope="module")
def unbroken(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as monkeypatch:
        pool.attach(monkeypatch)
        return run(trainer_in(folder), folder)


def trainer_in(folder, **options):
    return raydist.Trainer(trapped, folder / "job", params=folder, scaling=TWO, **options)


def assert_unchanged(outcome, unbroken):
    oracle.assert_same_bits(outcome[1], unbroken[1])
    assert outcome[0].history == unbroken[0].history
    assert outcome[0].metrics == unbroken[0].metrics


def touch(path):
    return lambda _: path.touch()


def failures_in(warnings):
    return [each for each in warnings if "are replaced" in each]


def assert_each_step_is_recorded_once(folder, faults, unbroken, failures):
    assert not [each for each in folder.iterdir() if each.is_file()]
    assert faults.seen == list(range(1, 37))
    assert raydist.Job(folder / "job").history == unbroken[0].history
    assert [step for step, _ in events_in(folder / "job/tensorboard/train", "loss")] == faults.seen
    assert len(hooks.status.read(str(folder / "job"))["failures"]) == failures


@pytest.mark.core
def test_a_kill_and_a_freeze_are_named_and_change_nothing(tmp_path, unbroken, warnings_logged):
    def freeze(context):
        os.kill(context.workers[1].pid, signal.SIGSTOP)

    faults = Faults({3: touch(tmp_path / "step-0"), 15: freeze})
    trainer = trainer_in(tmp_path, recovery=raydist.Recovery(stall_secs=5))
    assert_unchanged(run(trainer, tmp_path, faults, hooks.TensorBoard()), unbroken)
    killed, frozen = failures_in(warnings_logged())
    assert re.match(r"worker 0 \(pid \d+ on .*\) died", killed)
    assert re.match(r"worker 1 .* for \d s. It doesn't answer", frozen)
    assert_each_step_is_recorded_once(tmp_path, faults, unbroken, 2)


def test_a_failed_start_and_stalls_are_named_and_change_nothing(
    tmp_path, unbroken, warnings_logged
):
    (tmp_path / "start-1").touch()
    faults = Faults({9: touch(tmp_path / "stuck-0"), 15: touch(tmp_path / "starved")})
    trainer = trainer_in(tmp_path, recovery=raydist.Recovery(stall_secs=5))
    assert_unchanged(run(trainer, tmp_path, faults, hooks.TensorBoard()), unbroken)
    killed, stuck, starved = failures_in(warnings_logged())
    assert re.match(r"worker 1 \(pid \d+ on .*\) died", killed)
    assert re.match(
        r"worker 0 .* for \d s. It is stuck in this code:\n.*dawdle\n +time.sleep", stuck
    )
    assert "starved" in starved
    assert_each_step_is_recorded_once(tmp_path, faults, unbroken, 3)


def test_spares_take_over_after_kills_in_an_evaluation_and_a_save(
    tmp_path, unbroken, warnings_logged
):
    """An input task is killed too, which needs no new workers. Spares start after long runs too."""
    others, spares = actors(), []

    def note_spares(context):
        own = {each.pid for each in context.workers}
        assert not spares or own == spares[-1]
        eventually(lambda: len(actors() - others - own) == 2)
        spares.append(actors() - others - own)

    faults = Faults(
        {
            2: touch(tmp_path / "slow-0"),
            4: note_spares,
            9: touch(tmp_path / "input"),
            15: touch(tmp_path / "evaluation-1"),
            20: touch(tmp_path / "slow-0"),
            22: note_spares,
        },
        in_save=28,
    )
    trainer = trainer_in(
        tmp_path,
        checkpoints=raydist.Checkpoints(every_steps=7),
        recovery=raydist.Recovery(spares=2),
    )
    outcome = run(trainer, tmp_path, faults, hooks.TensorBoard(), listeners=[faults])
    assert_unchanged(outcome, unbroken)
    assert len(spares[0] | spares[1]) == 4
    died = re.findall(r"worker (\d) \(pid \d+ on .*\) died", "\n".join(warnings_logged()))
    assert died == ["1", "0"]
    assert_each_step_is_recorded_once(tmp_path, faults, unbroken, 2)


def test_failures_without_progress_end_the_job_and_are_listed(tmp_path):
    def kill(context):
        psutil.Process(context.workers[0].pid).kill()

    recovery = raydist.Recovery(max_failures=1)
    trainer = raydist.Trainer(
        models.regressor, tmp_path, scaling=ScalingConfig(), recovery=recovery
    )
    with pytest.raises(
        raydist.WorkerError, match=r"max_failures is 1:\n1. worker 0 .*\n2. worker 0 "
    ):
        trainer.train(models.Case(None).input(), epochs=1, hooks=[hooks.Every(kill, every_steps=1)])
