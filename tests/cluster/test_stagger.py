"""A job that starts on one worker, and gets more as it goes."""

import time

import models
import oracle
import pytest
from ray.train import ScalingConfig

import raydist
from raydist import hooks
from raydist.driver import schedule

TWO = ScalingConfig(num_workers=2)


@pytest.mark.parametrize(("stagger", "scale"), [("step", 10), ("time", 50)])
@pytest.mark.usefixtures("pool")
def test_a_staggered_group_grows_and_matches_keras(request, tmp_path, monkeypatch, stagger, scale):
    """Workers are added alike in both, so only one starts its own."""
    request.getfixturevalue("leaves_nothing" if stagger == "step" else "make_trainer")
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
