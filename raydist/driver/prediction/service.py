"""Has workers predict the parts of a lazy Dataset, whenever that is read."""

import uuid
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import Arrays, State
from raydist.cluster import placement
from raydist.cluster.request import ResourceRequest
from raydist.config import Recovery
from raydist.data.sharding import Topology
from raydist.data.tasks import Handle
from raydist.driver import executor as executors
from raydist.driver import idle_workers, returned
from raydist.driver.executor import Executor
from raydist.driver.prediction.progress import RowsBar
from raydist.driver.recovery import with_recovery
from raydist.driver.state import transfer
from raydist.errors import WorkerLostError
from raydist.messages import PREDICT, Array, ModelFactory, RunRequest
from raydist.runtime import connection
from raydist.worker.worker import Worker

Columns = dict[Hashable, Array]


class SplitBatches(NamedTuple):
    """Holds some consecutive batches: how many, their rows, and each worker's shard of them."""

    steps: int
    rows: int
    shards: Sequence[Handle]


class PartRequest(NamedTuple):
    """Asks for the predictions of one part of the input.

    Attributes:
        topology: What the batches were split for. It is `None` in a request for the topology.
    """

    example: Handle | None = None
    topology: Topology | None = None
    batch_size: int = 0
    batches: Sequence[SplitBatches] = ()


def executor_like(other: Executor, factory: ModelFactory) -> Executor:
    """Returns an executor for predictions, which asks for the same workers as `other` if it can.

    The rows are predicted while the caller's own code goes on, so never in its process. A TPU takes
    only some columns, and is left to training.
    """
    connection.connect()
    request = other.request
    recovery = other.recovery
    if request is None or request.accelerator == "TPU":
        request = placement.without_cpus(ResourceRequest(1, {"CPU": 1}))
        recovery = Recovery(max_failures=recovery.max_failures)
    elif placement.fills_cluster(request):  # The Dataset's other steps would wait for ever.
        request = placement.without_cpus(request)
    return Executor(factory, request, other.params, recovery)


class PredictionService:
    """Predicts parts with one model's weights, and holds the workers between two parts.

    Args:
        weights: The state of a `Trainer`'s model. The caller's own model has its weights with it.
    """

    def __init__(
        self, executor: Executor, record: Record, weights: State | None, bar: RowsBar
    ) -> None:
        self._bar = bar
        self._executor = executor
        self._record = record
        self._weights = weights
        self._request = executor.request
        # What the steps have written, such as the state of their noise, for new workers.
        self._written: Arrays = {}
        self._parts_done = 0

    def __call__(self, request: PartRequest) -> Topology | list[Columns]:
        """Returns the predictions in order, or the topology that the part has to be split for."""
        executor = self._executor
        with idle_workers.lock:
            if idle_workers.holder() is self:
                idle_workers.forget_holder()
            rows = 0
            self._bar.begin_part()
            try:
                reply = with_recovery(executor, lambda: self._predict(request), self._roll_back)
                if not isinstance(reply, Topology):
                    rows = sum(each.rows for each in request.batches)
                return reply
            except Exception as error:
                executor.tidy_after(error)
                raise
            finally:
                self._bar.end_part(rows)
                idle_workers.hold(self)

    def give_back(self) -> None:
        self._executor.leave_idle()

    def _roll_back(self, error: WorkerLostError) -> int:
        if error.of_input:  # The actor that has read the part is gone, and another will ask again.
            raise error
        return self._parts_done

    def _predict(self, request: PartRequest) -> Topology | list[Columns]:
        executor = self._executor
        self._start()
        if request.topology != executor.topology():
            return executor.topology()
        assert request.example
        executor.build(request.example, self._record, training=False)
        if not executor.is_in_step:
            self._load()
        found = []
        for steps, _, shards in request.batches:
            key = uuid.uuid4().hex
            run = RunRequest(PREDICT, 0, steps, self._record.step, False, request.batch_size)
            result = executor.run(run, [{key: shard} for shard in shards])
            found += returned.in_stretches(result.returned, steps)
        if keys := self._written_keys():
            self._written = executor.state_dict(keys)
        self._parts_done += 1
        return found

    def _start(self) -> None:
        """Takes the idle workers or starts new ones, which don't wait for the CPUs of a job."""
        executor = self._executor
        request = self._request
        assert request
        if executor.has_workers:
            return
        executor.ask_for(request)
        executor.adopt_idle()
        # The job that holds the CPUs may be waiting for these very predictions.
        if executors.has_any_workers(but=executor):
            executor.ask_for(placement.without_cpus(request))
        executor.start()

    def _load(self) -> None:
        executor = self._executor
        group = executor.group
        if self._weights:
            group.call(Worker.load_weights, transfer.delivered(group, self._weights), "none")
        executor.load_tables()
        if self._written:
            executor.load_state_dict(self._written)
        executor.mark_in_step()

    def _written_keys(self) -> list[str]:
        if sender := self._executor.sender:
            return sorted(sender.written[PREDICT])
        return [key for key in self._executor.model.keys if key.startswith("extra:")]
