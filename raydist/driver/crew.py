"""A Trainer's workers and opened inputs, which live from one call to the next."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.cluster.group import Group, LocalGroup
from raydist.cluster.request import Request
from raydist.data import sources
from raydist.data.feed import Feed
from raydist.data.input import Input
from raydist.data.sharding import Cut
from raydist.data.stream import Work
from raydist.data.tasks import Tasks, ThreadTasks
from raydist.driver.pipelines import PipelineSupply
from raydist.driver.supply import ColumnSupply, Supply
from raydist.errors import ConfigError
from raydist.log import logger
from raydist.messages import Built, InputFn, Recipe, Report, Run


class Crew:
    """Starts workers when they are first needed.

    Attributes:
        holds: The checkpoint whose training state the workers hold, if there is one.
    """

    def __init__(self, recipe: Recipe, request: Request | None, params: Any) -> None:
        self._recipe = recipe
        self._params = params
        self._request = request
        self._group: Group | None = None
        self._built: Built | None = None
        self._feeds: weakref.WeakKeyDictionary[Input, Feed] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()
        self._in_use = False
        self.holds: str | None = None
        workers, devices = (request.workers, request.devices) if request else (1, 1)
        self.cut = Cut(workers, devices, recipe.config.accumulate)

    @property
    def group(self) -> Group:
        if self._group is None:
            self._group = start_group(self._request)
        return self._group

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """After any exception the workers may be out of step or stuck, so they are ended."""
        if self._in_use:
            raise ConfigError(
                "This Trainer is in the middle of another call. From a hook, use context.evaluate."
            )
        self._in_use = True
        try:
            yield
        except BaseException:
            self.close()
            raise
        finally:
            self._in_use = False

    def open(
        self, input: Input, record: Record, *, training: bool, may_release: bool = True
    ) -> Supply:
        """Opens `input` and has the workers starting, in the order that fails or finishes soonest."""
        if not isinstance(input, Input):
            raise ConfigError(f"input must be a raydist.Input; got a {type(input).__name__}.")
        config = self._recipe.config
        if callable(input.source):
            source = InputFn(
                input.source, self._params, input.shard, config.seed, config.prefetch_to_device
            )
            return PipelineSupply(source, self.group, self.cut, training=training)
        if input.batch_size is None:
            raise ConfigError(
                "The Input needs a batch_size: the rows of one step, over all workers."
            )
        if input not in self._feeds:
            tasks = functools.cache(
                _ray_tasks if self._request or sources.is_dataset(input) else ThreadTasks
            )
            survey = sources.survey(input, tasks)
            if self._request and sources.is_lazy_dataset(input):
                self._make_room_for_data(may_release)
            elif survey.is_slow:
                _ = self.group
            self._feeds[input] = Feed(
                input,
                survey.open(),
                tasks,
                batch_size=input.batch_size,
                seed=config.seed,
                cut=self.cut,
            )
        _ = self.group
        return ColumnSupply(self._feeds[input], record)

    def _make_room_for_data(self, may_release: bool) -> None:
        from raydist import runtime
        from raydist.cluster import placement

        runtime.connect()
        if placement.leaves_room_for_data(None if self._group else self._request):
            _ = self.group
        elif self._group and may_release:
            logger.info(
                "the workers hold the CPUs that the Dataset needs, so they restart after it has run"
            )
            self._release()
        elif self._group and not placement.leaves_room_for_data(None, cpus=1):
            raise ConfigError(
                "The workers hold all the cluster's CPUs, so this Dataset could never run. "
                "Call its materialize() before training."
            )

    def build(self, supply: Supply, *, training: bool) -> Built:
        if self._built is None:
            built: Built = self.group.call("build", self._recipe, supply.example, training)[0]
            for limit in built.limits:
                self.warn_once(f"the result depends on how batches are cut: {limit}")
            self._built = built
        return self._built

    def forget_model(self) -> None:
        """The next `build` calls `model_fn` again."""
        self._built = self.holds = None

    def run(self, work: Work, *, training: bool, step: int, reset_metrics: bool) -> Report:
        order = Run(training, work.offset, len(work.sizes), step, reset_metrics)
        args = {rank: (order, work.rows(rank)) for rank in range(self.cut.workers)}
        reports: list[Report] = self.group.call_each("run", args)
        for note in sorted({note for report in reports for note in report.notes}):
            self.warn_once(note)
        return dataclasses.replace(reports[0], waited=max(each.waited for each in reports))

    def snapshot(self) -> State:
        prints = self.group.call("fingerprints")
        for name in prints[0]:
            if len({copy for each in prints for copy in each[name]}) > 1:
                self.warn_once(
                    f"replicas hold different values of {name!r}, and the first one's is saved. A "
                    "layer writes to it from its own rows: give it aggregation='mean' or 'sum'"
                )
        state: State = self.group.call_each("snapshot", {0: ()})[0]
        return state

    def warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text)

    def close(self) -> None:
        self._feeds.clear()
        self._release()

    def _release(self) -> None:
        group, self._group = self._group, None
        self.forget_model()
        if group:
            group.close()


def start_group(request: Request | None) -> Group:
    if request is None:
        return LocalGroup()
    from raydist.cluster.actors import ActorGroup

    return ActorGroup(request)


def _ray_tasks() -> Tasks:
    from raydist import runtime
    from raydist.data.ray_tasks import RayTasks

    runtime.connect()
    return RayTasks()
