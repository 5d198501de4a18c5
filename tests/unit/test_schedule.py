"""The driver's decisions, which need no workers, disk or clock."""

import dataclasses

import pytest

import raydist
from raydist.checkpoint.cleanup import expendable
from raydist.cluster.request import ResourceRequest, fits, matches, threads
from raydist.data.order import Cursor, Order
from raydist.driver import schedule
from raydist.util.log import Waiting


def test_triggers():
    by_steps = schedule.Trigger([4, None, 6], None, now=0)
    assert [step for step in range(1, 13) if by_steps.fires(step, 99)] == [4, 6, 8, 12]
    assert [by_steps.next_step(step) for step in (0, 4, 7)] == [4, 6, 8]
    by_time = schedule.Trigger([None], 10, now=0)
    assert [now for now in (3, 11, 15, 21, 22) if by_time.fires(1, now)] == [11, 21]
    assert by_time.next_step(3) is None
    assert schedule.Trigger([], None, now=0).fires(1, 0)


def test_runs_land_on_what_is_due():
    assert schedule.run_length(10, 50, [None, 25, 100]) == 15
    assert schedule.run_length(10, 5, [None, 25]) == 5


@pytest.mark.parametrize(("step_secs", "settled"), [(0.001, 500), (0.05, 10), (3, 1)])
def test_pacer_settles_at_half_a_second(step_secs, settled):
    pacer = schedule.RunPacer(None)
    pacer.observe(pacer.steps, 5)  # Compilation.
    for _ in range(5):
        pacer.observe(pacer.steps, pacer.steps * step_secs)
    assert pacer.steps == pytest.approx(settled, abs=1)
    # A run that was cut short doesn't make the next ones short.
    pacer.observe(1, step_secs)
    assert pacer.steps >= settled * 0.8


def test_a_fixed_pace_stays():
    pacer = schedule.RunPacer(7)
    pacer.observe(7, 100)
    assert pacer.steps == 7


START = Cursor(Order(100, True, 0, 10, 50), 10)
MIDWAY = dataclasses.replace(START, epoch=2, position=30)


@pytest.mark.parametrize(
    ("saved", "start", "position", "said"),
    [
        (MIDWAY, START, 30, None),
        (MIDWAY, Cursor(Order(100, True, 0, 7, 70), 10), 30, None),
        (MIDWAY, Cursor(START.order, 20), 30, "batch_size was 10 and is now 20"),
        (MIDWAY, Cursor(Order(90, True, 0, 10, 50), 10), 0, "rows was 100 and is now 90"),
        (MIDWAY, Cursor(Order(100, True, 1, 10, 50), 10), 0, "seed was 0 and is now 1"),
        (dataclasses.replace(START, epoch=2), Cursor(Order(5, False, 0, 1, 5), 1), 0, None),
    ],
)
def test_resume(saved, start, position, said):
    cursor, news = schedule.resume(saved, start)
    assert (cursor.epoch, cursor.position, cursor.batch_size) == (2, position, start.batch_size)
    assert cursor.order == (saved.order if position else start.order)
    assert news is None if said is None else said in news


@pytest.mark.parametrize(
    ("policy", "gone"),
    [
        ({}, {10}),
        ({"keep": 2}, {10, 20, 30, 40}),
        ({"keep": 1, "keep_every_steps": 20}, {10, 30, 50}),
    ],
)
def test_what_to_keep(policy, gone):
    assert expendable([30, 10, 20, 40, 50, 60], raydist.Checkpoints(**policy)) == gone


@pytest.mark.parametrize(
    ("workers", "resources", "strategy", "expected"),
    [
        (3, {"CPU": 2}, "PACK", True),
        (4, {"CPU": 2}, "PACK", False),
        (3, {"CPU": 2}, "STRICT_PACK", False),
        (2, {"CPU": 1}, "STRICT_SPREAD", True),
        (3, {"CPU": 1}, "STRICT_SPREAD", False),
        (2, {"CPU": 1, "disk": 1}, "PACK", False),
        (70, {"CPU": 0.1}, "PACK", True),
    ],
)
def test_fits(workers, resources, strategy, expected):
    assert (
        fits(ResourceRequest(workers, resources, strategy), [{"CPU": 4}, {"CPU": 3, "disk": 1}])
        == expected
    )


def test_label_selectors():
    rules = ["a", "b", "!a", "!b", "in(a, b)", "!in(a,b)", "in(b,c)"]
    assert [rule for rule in rules if matches({"zone": rule}, {"zone": "a"})] == [
        "a",
        "!b",
        "in(a, b)",
    ]


@pytest.mark.parametrize(
    ("cpus", "cores", "neighbours", "expected"),
    [(None, 16, 2, 8), (None, 2, 3, 1), (4, 64, 2, 4), (4, 4, 2, 2), (0.5, 8, 1, 1)],
)
def test_threads_fit_the_workers_share(cpus, cores, neighbours, expected):
    assert threads(cpus, cores, neighbours) == expected


def test_a_long_wait_says_what_for(caplog):
    times = iter([0, 10, 31, 40, 92])
    waiting = Waiting(clock=lambda: next(times))
    for _ in range(4):
        waiting.tick(lambda: "rows")
    assert caplog.messages == ["waiting for rows (31 s so far)", "waiting for rows (92 s so far)"]


def test_large_groups_take_longer_runs_up_to_a_point():
    def settled(workers, stall_secs=None):
        pacer = schedule.RunPacer(None, workers, stall_secs)
        for _ in range(9):
            pacer.observe(pacer.steps, pacer.steps / 128)
        return pacer.steps

    assert [settled(each) for each in (1, 2, 8, 64, 1000)] == [64, 64, 256, 640, 640]
    assert settled(256, stall_secs=4) == 128
