"""A job that a release wrote goes on, and ends as it would have then."""

import json
import shutil
from pathlib import Path

import oracle
import pytest
import released

RELEASE = Path(__file__).parents[1] / "fixtures" / "97eee84"


def stored(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


@pytest.mark.parametrize("name", released.PROGRAMS)
@pytest.mark.core
def test_a_released_job_ends_as_the_release_ended_it(make_trainer, tmp_path, warnings_logged, name):
    program, end = released.PROGRAMS[name], stored("ends")[name]
    shutil.copytree(RELEASE / "jobs" / name, tmp_path / "job")
    trainer = make_trainer(program.model_fn, program.workers)
    result = program.train(trainer, RELEASE / "data")
    assert (result.step, len(result.history)) == (end["step"], end["step"] - program.stop)
    assert result.metrics == pytest.approx(end["metrics"], abs=1e-5)
    oracle.assert_weights(trainer.variables(), end["weights"])
    assert not [each for each in warnings_logged() if "starts again" in each]
