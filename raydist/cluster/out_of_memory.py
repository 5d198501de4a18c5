"""Adds advice on what to change to the error of a worker that has run out of memory."""

import contextlib
from collections.abc import Callable, Iterator

from raydist.data.sharding import Topology
from raydist.errors import WorkerError, is_out_of_memory
from raydist.messages import ModelInfo

MODEL_ADVICE = (
    "No step had begun, so a smaller batch won't help: the model must fit on one device. "
    "Config(shard_optimizer=True) and ShardedEmbedding spread parts of it. "
    "On a GPU, see with nvidia-smi whether another process holds its memory."
)


def step_advice(batch_size: int, topology: Topology, model: ModelInfo) -> str:
    """Returns the advice for a step: ways to halve the rows that a replica computes at once."""
    parts = topology.workers * topology.devices * topology.num_microbatches
    rows = -(-batch_size // parts)
    if rows <= 1:
        return (
            "Each replica computes one row at a time already. Make the model or its rows smaller, "
            "or use mixed precision."
        )
    smaller = f"batch_size={batch_size // 2}"
    now = f"Each replica computes {rows} rows at once."
    if not model.can_accumulate:
        return f"{now} To halve that, use {smaller}."
    result = " but for batch norm's statistics" if model.batch_norm == "global" else ""
    return (
        f"{now} To halve that, use Config(accumulate={2 * topology.num_microbatches}), which keeps "
        f"the result{result}; or {smaller}; or twice the workers."
    )


@contextlib.contextmanager
def advising(text: Callable[[], str]) -> Iterator[None]:
    """Adds `text()` to an out-of-memory error that is raised in the block."""
    try:
        yield
    except Exception as error:
        if isinstance(error, WorkerError) and error.is_out_of_memory:
            error.args = (f"{error.args[0]} {text()}",)
        elif is_out_of_memory(error):
            error.add_note(text())
        raise
