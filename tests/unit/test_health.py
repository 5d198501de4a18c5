"""Decisions about failures, stalls, versions and time, with no workers and no clock."""

import pytest

import raydist
from raydist.cluster import stalls, versions
from raydist.cluster.stalls import ProbeReply
from raydist.driver import health, schedule
from raydist.driver.health import FailureCounter, StragglerDetector
from raydist.errors import WorkerLostError
from raydist.messages import COLD_SECS


def test_only_failures_without_progress_count():
    failures = FailureCounter(2)
    for step in (0, 0, 5, 5, 9, 9):
        failures.add(WorkerLostError(f"at {step}"), step)
    with pytest.raises(raydist.WorkerError, match=r"3 times.*step 9.*\n1. at 9\n2. at 9\n3. last"):
        failures.add(WorkerLostError("last"), 9)


def test_patience_adapts_to_runs_and_allows_for_compiling():
    patience = stalls.Timeouts(None)
    assert patience.limit("run") == COLD_SECS
    patience.observe("run", 0.5)
    assert patience.limit("run") == stalls.LEAST_SECS
    patience.observe("run", 12)
    assert patience.limit("run") == 120
    patience.expect(5, training=True)
    assert patience.limit("run") == 600
    patience.expect(5, training=False)
    assert patience.limit("run") == COLD_SECS
    assert stalls.Timeouts(7).limit("run") == 7
    assert stalls.Timeouts(7).limit("run", {1: "compiling"}) == COLD_SECS


@pytest.mark.parametrize(
    ("stuck", "text"),
    [
        (None, "doesn't answer"),
        (ProbeReply("working", stack="line 3"), "line 3"),
        (ProbeReply("input"), "starved"),
        (ProbeReply("working", busy=1.0), "still computing"),
    ],
)
def test_the_stuck_worker_is_blamed_and_not_those_that_wait(stuck, text):
    rank, doing = stalls.blame({0: ProbeReply("working"), 1: stuck, 2: ProbeReply("working")})
    assert rank == 1
    assert text in doing


def test_the_worker_that_most_cannot_reach_is_blamed():
    missed = {0: (2,), 1: (2,), 2: (0, 1)}
    assert (
        stalls.blame(
            {rank: ProbeReply("working", unreachable=each) for rank, each in missed.items()}
        )[0]
        == 2
    )


def test_only_a_steady_straggler_is_named_and_once():
    slow, even = [(1, 0.6), (1, 0.0), (1, 0.6)], [(1, 0.1)] * 3
    stragglers = StragglerDetector()
    assert not any(stragglers.observe(each) for each in [slow, slow, even] * 20)
    assert list(filter(None, map(stragglers.observe, [slow] * 40))) == [(1, pytest.approx(2.5))]


def test_workers_join_by_the_estimators_rules():
    by_time, by_step = (raydist.Config(stagger=each) for each in ("time", "step"))
    assert [schedule.staggered(by_time, 20, 0, secs)[0] for secs in (0, 5, 59, 60)] == [
        1,
        2,
        12,
        20,
    ]
    assert [schedule.staggered(by_step, 3, step, 0) for step in (0, 5545, 8788)] == [
        (1, 5545),
        (2, 8788),
        (3, None),
    ]


def test_each_second_is_counted_once():
    now = [0.0]
    spent = health.Times(lambda: now[0])
    now[0] += 100
    with spent.spending("hooks"):
        now[0] += 1
        with spent.spending("compute"):
            now[0] += 39
            spent.move("input", 30)
    seconds = spent.seconds()
    assert {kind: each for kind, each in seconds.items() if each} == {
        "start": 100,
        "hooks": 1,
        "compute": 9,
        "input": 30,
    }
    assert health.speed_advice(seconds).startswith("75% of the time goes into waiting for input")
    assert health.speed_advice({**seconds, "compute": 31}) is None


def test_versions_are_compared():
    ours = {"raydist": "1", "keras": "3", "tensorflow": "2"}
    other = {**ours, "keras": "4"}
    assert versions.compare(ours, [("a", ours)]) == []
    assert versions.compare(ours, [("a", other)]) == [
        "the workers have keras 4, but the driver has 3"
    ]
    with pytest.raises(raydist.ClusterError, match="Node b has keras 4, but node a has 3"):
        versions.compare(ours, [("a", ours), ("b", other)])
    with pytest.raises(raydist.ClusterError, match="Node a has raydist 0, but the driver has 1"):
        versions.compare(ours, [("a", {**ours, "raydist": "0"})])
