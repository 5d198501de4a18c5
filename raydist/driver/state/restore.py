"""Gives new workers their first state: a fresh job's, or a snapshot's."""

import sys

from raydist.checkpoint import hook_state
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import Checksums, StateValues
from raydist.config import WarmStart
from raydist.driver import hookset
from raydist.driver.executor import Executor
from raydist.driver.state import transfer, warm_start
from raydist.driver.state.checkpointer import Snapshot
from raydist.messages import HookCall
from raydist.worker.worker import Worker

# TensorFlow uses this as the global seed if none is set.
DEFAULT_GLOBAL_SEED = 87654321


def first_record() -> Record:
    """Returns a fresh job's record, with this process's global seed. It loads no TensorFlow."""
    if "tensorflow" not in sys.modules:
        return Record(global_seed=DEFAULT_GLOBAL_SEED)
    from raydist.engine.compat import tf_compat

    return Record(global_seed=tf_compat.global_seed())


def restore(executor: Executor, snapshot: Snapshot) -> None:
    """Loads a snapshot into the workers: their variables, and their hooks' states."""
    names = hookset.worker_hook_names(executor.model.hooks)
    stored = [snapshot.record.hooks.get(name, []) for name in names]
    hooks = hook_state.unpack(stored, snapshot.state.hooks) if stored else []
    state = transfer.delivered(executor.group, snapshot.state)
    for note in executor.group.call(Worker.restore, state, hooks)[0]:
        executor.warn_once(note)


def begin(
    executor: Executor, start: WarmStart | None, weights: StateValues, call: HookCall
) -> Checksums:
    """Gives a fresh job's workers the same first state, then applies the warm start and `init_fn`.

    Returns the chief's checksums from before those two.
    """
    executor.load_tables()
    as_built = _agree_on_first_state(executor)
    if start:
        warm_start.apply(start, weights, executor)
    if "init_fn" in executor.model.scaffold:
        executor.call_hook(call, chief_only=True)
    return as_built


def _agree_on_first_state(executor: Executor) -> Checksums:
    """Copies the chief's state to any workers that may differ, and returns its checksums."""
    group = executor.group
    chiefs, *others = group.call(Worker.checksums)
    # The seed doesn't reach every source of randomness, such as NumPy's `default_rng()`.
    has_local = others and any(not key.startswith("metrics:") for key in executor.model.local_keys)
    if has_local or any(checksums != chiefs for checksums in others):
        group.call(Worker.load_weights, executor.snapshot(check=False)[0], "all")
    return chiefs[0]
