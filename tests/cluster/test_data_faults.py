"""The input goes on through the loss of workers, tasks, actors and nodes."""

import functools
import json
import os
import signal
import sys

import oracle
import pipelines
import pytest
import stepped
from faults import Faults
from processes import ROOT, run
from ray.train import ScalingConfig

import raydist
from raydist.data import order


def test_a_lost_worker_replays_nothing_of_a_random_pipeline(
    tmp_path, monkeypatch, leaves_nothing, warnings_logged
):
    def train(name, source, hooks=(), **options):
        model_fn = functools.partial(stepped.model_fn, {"dropout": 0.3})
        scaling = ScalingConfig(num_workers=2)
        with raydist.Trainer(model_fn, tmp_path / name, scaling=scaling) as trainer:
            data = raydist.Input(source, label="y", batch_size=12, shuffle=True, stream=True)
            trainer.train(data, epochs=2, hooks=hooks)
        return trainer.variables()

    monkeypatch.setattr(order, "STREAM_WINDOW_ROWS", 50)
    # The newest snapshot is then likely to be in the epoch before.
    kill = Faults({13: lambda context: os.kill(context.workers[1].pid, signal.SIGKILL)})
    broken = train(
        "job", lambda epoch: pipelines.random_rows(tmp_path / str(epoch), 130, 7), [kill]
    )
    (failure,) = warnings_logged()
    assert "died" in failure
    assert [len(pipelines.saved_rows(tmp_path / name)["x"]) for name in "01"] == [130, 130]

    def recorded(epoch):
        rows = pipelines.saved_rows(tmp_path / str(epoch))
        return pipelines.numbers(130, 3).map_batches(
            lambda batch: {name: rows[name][batch["id"]] for name in rows}
        )

    oracle.assert_same_bits(broken, train("unbroken", recorded))


@pytest.mark.timeout(600)
def test_cpu_nodes_take_the_work_and_their_loss_changes_nothing(tmp_path):
    run([sys.executable, ROOT / "tests/scripts/data_nodes.py", tmp_path], tmp_path)
    seen = json.loads((tmp_path / "seen.json").read_text())
    unbroken, broken = seen["unbroken"], seen["broken"]
    assert (broken["weights"], broken["scores"]) == (unbroken["weights"], unbroken["scores"])
    assert not (broken["left"] or seen["traps"] or seen["warnings"])
    # The head calls a function once, on the first rows.
    assert unbroken["nodes"] == {"workers": 301, "head": 1}
    assert broken["nodes"].pop("head") == seen["builders"] == 1
    assert {"third", "fourth"} <= set(broken["nodes"]) <= {"first", "second", "third", "fourth"}


def test_a_job_on_a_node_that_stops_answering_is_done_elsewhere(tmp_path):
    done = run([sys.executable, ROOT / "tests/scripts/frozen_node.py", tmp_path], tmp_path)
    assert "head" in done.stdout.splitlines()
