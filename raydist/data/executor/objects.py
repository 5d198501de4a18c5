"""Values in Ray's object store. Ray Data moves only tables, so a job's results travel as those.

Workers import this, so it must not load Ray Data, which takes 50 MB and half a second.
"""

import dataclasses
import pickle
import traceback
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from raydist.errors import InputError, RaydistError, WorkerLostError

# Ray sends a result of up to 100 KiB to the task's owner, which is the driver.
_INLINE_BYTES = 102 << 10


@dataclasses.dataclass(frozen=True)
class Stored:
    """A `Handle` of an object that exists.

    Attributes:
        roots: What Ray needs to make it again if its node is lost.
    """

    ref: Any
    size: int = 0
    is_packed: bool = False
    roots: frozenset[Any] = frozenset()
    seconds = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        # Each reference that another process borrows costs the driver messages.
        return Stored, (self.ref, self.size, self.is_packed)

    def get(self) -> Any:
        try:
            value = ray.get(self.ref)
        except ray.exceptions.RayError as error:
            raise plain_error(error) from None
        return unpack(value) if self.is_packed else value

    def wait(self, seconds: float) -> bool:
        return True

    def if_ready(self) -> "Stored":
        return self


def pack(value: object, *, inline: bool = False) -> pa.Table:
    """A row for each of its buffers, which are not copied. With `inline` it goes to the driver."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, 5, buffer_callback=buffers.append)
    raw = [memoryview(head), *(buffer.raw() for buffer in buffers)]
    ballast = 0 if inline else max(_INLINE_BYTES - sum(each.nbytes for each in raw), 0)
    return _table([*raw, bytes(ballast)])


def unpack(table: pa.Table) -> Any:
    """Raises what a failed job has left in the value's place."""
    head, *buffers, _ = (chunk[0].as_buffer() for chunk in table.column(0).chunks)
    value = pickle.loads(head, buffers=buffers)
    if isinstance(value, RaydistError):
        raise value
    return value


def pack_last(value: object) -> pa.Table:
    """What a job ends with. It alone has one row, so it is known without being fetched."""
    return _table([pickle.dumps(value)])


def unpack_last(table: pa.Table) -> Any:
    return pickle.loads(table.column(0)[0].as_py())


def _table(buffers: list[Any]) -> pa.Table:
    def cell(data: pa.Buffer) -> pa.Array:
        offsets = pa.py_buffer(np.array([0, data.size], np.int64))
        return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, data])

    return pa.table({"buffer": pa.chunked_array([cell(pa.py_buffer(each)) for each in buffers])})


def plain_error(error: BaseException) -> RaydistError:
    """What is inside Ray's wrappers. Only a loss is worth trying again."""
    cause = error
    while isinstance(cause, ray.exceptions.RayTaskError):
        cause = cause.cause
    # Settings are refused while Ray unpickles a task's arguments.
    if isinstance(inner := getattr(cause, "client_exc", None), RaydistError):
        return inner
    if isinstance(cause, RaydistError):
        return cause
    is_users = isinstance(cause, ray.exceptions.UserCodeException)
    is_users |= "error raised in its creation task" in str(cause)
    if isinstance(cause, ray.exceptions.RayError) and not is_users:
        return WorkerLostError(f"rows were lost: {str(cause).strip()}", of_input=True)
    is_remote = isinstance(error, ray.exceptions.RayError)
    trace = str(error) if is_remote else "".join(traceback.format_exception(error))
    return InputError(f"Reading the input failed:\n{trace.strip()}")
