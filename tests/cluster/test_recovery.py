"""Promises 3 and 4, with real kills and freezes of real workers."""

import functools
import os
import re
import signal
import time

import keras
import models
import numpy as np
import oracle
import psutil
import pytest
import tensorflow as tf
from ray.train import ScalingConfig
from test_cluster import actors, eventually, leaves_nothing  # noqa: F401
from test_hooks import events_in
from traps import claim, die_if, jitter

import raydist
from raydist import hooks
from raydist.driver import health, schedule

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("leaves_nothing"), pytest.mark.timeout(300)]
TWO = ScalingConfig(num_workers=2)


class Trap(keras.layers.Layer):
    """Calls a Python function in every step, and changes nothing."""

    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def call(self, x, training=False):
        with tf.control_dependencies([tf.numpy_function(self.fn, [training], tf.bool)]):
            return tf.identity(x)

    def compute_output_shape(self, shape):
        return shape


def trapped(params):
    rank = tf.distribute.get_strategy().cluster_resolver.task_id
    die_if(params / f"start-{rank}")

    def dawdle(training):
        die_if(params / f"{'step' if training else 'evaluation'}-{rank}")
        if claim(params / f"stuck-{rank}"):
            time.sleep(1000)
        return True

    return models.regressor(
        lambda: keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 40)),
        hidden=lambda: [keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.3), Trap(dawdle)],
    )


class Faults(raydist.Hook, hooks.SaveListener):
    """Does each thing once, at its step. Its state is the steps that it has seen."""

    every_steps = 1

    def __init__(self, by_step, in_save=None):
        self.by_step, self.in_save, self.seen = by_step, in_save, []

    def after_run(self, context):
        self.seen.append(context.step)
        self.by_step.pop(context.step, lambda _: None)(context)

    def before_save(self, context):
        if context.step == self.in_save:
            self.in_save = os.kill(context.workers[0].pid, signal.SIGKILL)

    def get_state(self):
        return self.seen

    def set_state(self, state):
        self.seen = state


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
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return run(raydist.Trainer(trapped, folder / "job", params=folder, scaling=TWO), folder)


def assert_unchanged(outcome, unbroken):
    oracle.assert_same_bits(outcome[1], unbroken[1])
    assert outcome[0].history == unbroken[0].history
    assert outcome[0].metrics == unbroken[0].metrics


def touch(path):
    return lambda _: path.touch()


def test_kills_change_nothing(tmp_path, unbroken, warnings_logged):
    (tmp_path / "start-1").touch()
    steps = {3: "step-0", 9: "input", 15: "evaluation-1"}
    faults = Faults({step: touch(tmp_path / name) for step, name in steps.items()}, in_save=28)
    policy = raydist.Checkpoints(every_steps=7)
    trainer = raydist.Trainer(
        trapped, tmp_path / "job", params=tmp_path, scaling=TWO, checkpoints=policy
    )
    assert_unchanged(
        run(trainer, tmp_path, faults, hooks.TensorBoard(), listeners=[faults]), unbroken
    )
    assert not [each for each in tmp_path.iterdir() if each.is_file()]
    died = re.findall(r"worker (\d) \(pid \d+ on .*\) died", "\n".join(warnings_logged()))
    assert died == ["1", "0", "1", "0"]
    assert faults.seen == list(range(1, 37))
    assert raydist.Job(tmp_path / "job").history == unbroken[0].history
    assert [
        step for step, _ in events_in(tmp_path / "job/tensorboard/train", "loss")
    ] == faults.seen
    assert len(hooks.status.read(str(tmp_path / "job"))["failures"]) == 4


def test_stalls_are_named_and_change_nothing(tmp_path, unbroken, warnings_logged):
    def freeze(context):
        os.kill(context.workers[1].pid, signal.SIGSTOP)

    faults = Faults({3: freeze, 9: touch(tmp_path / "stuck-0"), 15: touch(tmp_path / "starved")})
    recovery = raydist.Recovery(stall_secs=5)
    trainer = raydist.Trainer(
        trapped, tmp_path / "job", params=tmp_path, scaling=TWO, recovery=recovery
    )
    assert_unchanged(run(trainer, tmp_path, faults), unbroken)
    frozen, stuck, starved = (each for each in warnings_logged() if "are replaced" in each)
    assert re.match(r"worker 1 .* for \d s. It doesn't answer", frozen)
    assert re.match(
        r"worker 0 .* for \d s. It is stuck in this code:\n.*dawdle\n +time.sleep", stuck
    )
    assert "starved" in starved


def test_spares_take_over_and_are_refilled(tmp_path, unbroken):
    others, spares = actors(), []

    def wait_for_spares(context):
        time.sleep(1.1)

    def kill(context):
        own = {each.pid for each in context.workers}
        assert not spares or own == spares[-1]
        eventually(lambda: len(actors() - others - own) == 2)
        spares.append(actors() - others - own)
        os.kill(context.workers[1].pid, signal.SIGKILL)

    faults = Faults({2: wait_for_spares, 4: kill, 20: wait_for_spares, 22: kill})
    recovery = raydist.Recovery(spares=2)
    trainer = raydist.Trainer(
        trapped, tmp_path / "job", params=tmp_path, scaling=TWO, recovery=recovery
    )
    assert_unchanged(run(trainer, tmp_path, faults), unbroken)
    assert len(spares[0] | spares[1]) == 4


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


def test_running_out_of_memory_suggests_accumulate(tmp_path):
    def greedy():
        def train_step(batch):
            return tf.reduce_sum(tf.random.stateless_normal([2**50 + batch.step], [0, 0]))

        return raydist.ModelSpec(train_step=train_step)

    with pytest.raises(raydist.WorkerError, match=r"worker 0 ran out of memory.*accumulate"):
        raydist.Trainer(greedy, tmp_path, scaling=ScalingConfig()).train(models.Case(None).input())


def lagging():
    seconds = 0.02 * tf.distribute.get_strategy().cluster_resolver.task_id
    return models.regressor(hidden=lambda: [Trap(lambda _: time.sleep(seconds) or True)])


def test_a_steadily_slower_worker_is_named(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setattr(health, "SLOW_SECS", 1)
    with raydist.Trainer(lagging, tmp_path, scaling=TWO) as trainer:
        times = trainer.train(models.Case(None).input(), epochs=40).times
    (warning,) = warnings_logged()
    assert re.match(r"worker 1 .* is steadily slower", warning)
    assert times["compute"] > 199 * 0.02 - 0.5


@pytest.mark.parametrize(("stagger", "scale"), [("step", 10), ("time", 50)])
def test_a_staggered_group_grows_and_matches_keras(tmp_path, monkeypatch, stagger, scale):
    case, counts, started = models.CASES["adam"], [], time.monotonic()
    staggered = schedule.staggered

    def count(context):
        counts.append(len(context.workers))
        if stagger == "time" and context.step == 6:
            # All but the last second of the wait is skipped.
            skipped = started + scale - time.monotonic()
            monkeypatch.setattr(
                schedule, "staggered", lambda *args: staggered(*args[:3], args[3] + skipped)
            )
            time.sleep(1)

    config = raydist.Config(stagger=stagger, stagger_scale=scale)
    with raydist.Trainer(case.model_fn, tmp_path, scaling=TWO, config=config) as trainer:
        trainer.train(
            case.input(), max_steps=models.STEPS, hooks=[hooks.Every(count, every_steps=1)]
        )
    assert counts == [1] * 6 + [2] * 14
    oracle.assert_weights(trainer.variables(), oracle.expected("adam").weights)


def test_a_model_over_2_gb_survives_a_kill_and_a_checkpoint(tmp_path):
    size = 2**29 + 2**20

    def huge():
        table = tf.Variable(tf.zeros(size))

        def train_step(batch):
            table.scatter_add(tf.IndexedSlices(tf.ones(1), (size - 1 - batch.step)[None]))

        return raydist.ModelSpec(train_step=train_step, state={"table": table})

    faults = Faults({2: lambda context: context.save()}, in_save=3)
    with raydist.Trainer(
        huge, tmp_path, scaling=ScalingConfig(), checkpoints=raydist.Checkpoints(keep=1)
    ) as trainer:
        trainer.train(models.Case(None).input(), max_steps=3, hooks=[faults], listeners=[faults])
    table = trainer.variables()["table"]
    assert faults.in_save is None
    assert (table.nbytes > 2**31, np.count_nonzero(table), list(table[-3:])) == (True, 3, [1, 1, 1])
