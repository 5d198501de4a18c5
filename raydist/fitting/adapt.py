"""Implements `adapt`, which gives a preprocessing layer its state in one pass over an `Input`."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raydist.cluster.request import from_scaling
from raydist.data import local, names, options, sources
from raydist.data.dataset import ColumnDataset
from raydist.data.iterator import BatchIterator
from raydist.data.options import InputOptions
from raydist.data.schema import STRING, Column, SchemaError
from raydist.data.source import KnownSchema
from raydist.data.statistics import survey
from raydist.data.statistics.counters import RowCounter
from raydist.data.tasks import ThreadTasks
from raydist.driver import idle_workers
from raydist.errors import ConfigError, InputError
from raydist.input import Input
from raydist.serialization import PinnedFunction

if TYPE_CHECKING:
    from ray.train import ScalingConfig

    from raydist.engine.adapting.lessons import Lesson

# How long Ray may take to report the CPUs of workers that have ended.
_RELEASE_SECS = 10.0
# An `input_fn` is counted in blocks, of which this many make a small input.
_SMALL_BLOCKS = 4


def adapt(layer: Any, input: Input, *, scaling: "ScalingConfig | None" = None) -> None:
    """Gives a preprocessing layer the state that its own `adapt` would, in one pass over `input`.

    Args:
        layer: Keras's `Normalization`, `StringLookup`, `IntegerLookup`, `TextVectorization`,
            `Discretization` or `FeatureSpace`.
        input: The rows. A `FeatureSpace` takes the columns that it names, and any other layer takes
            the input's features, side by side.
        scaling: Says how many tasks read and count at once on the cluster. With `None`, this
            process does.
    """
    if not isinstance(input, InputOptions) or isinstance(input.source, BatchIterator):
        raise ConfigError(
            f"input must be a raydist.Input of columns or of an input_fn; got {input!r:.80}. "
            'For an array, give raydist.Input({"x": array}).'
        )
    cpus = None if scaling is None else _cpus(scaling)
    from raydist.engine.adapting import lessons, targets
    from raydist.engine.model import build

    build.check_backend()
    targets.check(layer)
    features = targets.by_feature(layer)
    if features == {}:
        lessons.finish(layer, [], [])
    elif options.is_input_fn(input):
        _adapt_on_pipeline(layer, features, input, cpus)
    else:
        _adapt_on_columns(layer, features, input, cpus)


def _cpus(scaling: "ScalingConfig") -> int:
    """Returns how many tasks may run at once, and refuses what tasks can't honour."""
    request = from_scaling(scaling)
    if set(request.resources) != {"CPU"} or request.labels or request.strategy != "PACK":
        raise ConfigError(
            "adapt runs as tasks on any nodes' CPUs, so it can't honour accelerators, other "
            "resources, labels or a placement strategy. Give it "
            f"scaling=ScalingConfig(num_workers={request.workers})."
        )
    return max(int(request.workers * request.resources["CPU"]), 1)


def _adapt_on_columns(
    layer: Any, features: Mapping[str, Any] | None, input: InputOptions, cpus: int | None
) -> None:
    from raydist.engine.adapting import lessons, targets

    if features:
        spelled = _spellings(list(features), input)
        features = {spelled[name]: preprocessor for name, preprocessor in features.items()}
    used = tuple(features or options.mentioned(input)["features"])
    input = _reading_only(used, input)
    _make_room(input)
    texts = [name for name in used if targets.takes_text(features[name] if features else layer)]
    dataset = _open(input, texts, cpus)
    # The features may be known only now, and those of a text file may have been taken for numbers.
    guessed = dataset.guessed_numbers(dataset.schema.features)
    if guessed and targets.takes_text(layer) and not input.transform:
        dataset.cancel()
        dataset = _open(input, guessed, cpus)
    try:
        schema = dataset.schema
        planned = _plan(layer, features, {name: schema.column(name) for name in schema.features})
        tokenizes = any(lesson.runs_layer for lesson in planned)
        summaries = survey.of_dataset(dataset, _counters(planned), tokenizes=tokenizes)
    except SchemaError as error:
        raise dataset.explain(error) from None
    finally:
        dataset.cancel()
    lessons.finish(layer, planned, summaries)


def _adapt_on_pipeline(
    layer: Any, features: Mapping[str, Any] | None, input: InputOptions, cpus: int | None
) -> None:
    """Reads an `input_fn` here, since a pipeline that is divided may give other rows."""
    from raydist.engine.adapting import lessons
    from raydist.engine.adapting.pipelines import PipelineColumns

    pipeline = PipelineColumns(input.source, features)
    with contextlib.ExitStack() as stack:
        try:
            planned = _plan(layer, features, pipeline.columns)
            blocks = pipeline.blocks(local.SMALL_BYTES // _SMALL_BLOCKS)
            first = list(itertools.islice(blocks, _SMALL_BLOCKS + 1))
            is_large = len(first) > _SMALL_BLOCKS
            tasks = local.ray_data_tasks(cpus) if cpus and is_large else ThreadTasks()
            stack.callback(tasks.cancel)
            summaries = survey.of_blocks(tasks, itertools.chain(first, blocks), _counters(planned))
        except SchemaError as error:
            raise InputError(f"The input_fn's {error.column!r}: {error.problem}") from None
    lessons.finish(layer, planned, summaries)


def _plan(
    layer: Any, features: Mapping[str, Any] | None, columns: Mapping[str, Column]
) -> list["Lesson"]:
    from raydist.engine.adapting import lessons

    if features is None:
        return [lessons.plan(layer, list(columns.values()), is_feature=False)]
    return [lessons.plan(each, [columns[name]], is_feature=True) for name, each in features.items()]


def _counters(planned: Sequence["Lesson"]) -> list[RowCounter]:
    """Returns the lessons' counters. One that may call the user's code takes its settings along."""
    return [
        PinnedFunction(each.counter, f"The layer {each.layer.name!r}")
        if each.runs_layer
        else each.counter
        for each in planned
    ]


def _spellings(wanted: Sequence[str], input: InputOptions) -> dict[str, str]:
    """Maps a `FeatureSpace`'s names to the input's own spelling of them, where it has one."""
    if listed := options.mentioned(input)["features"]:
        return names.require("The FeatureSpace", wanted, listed, "features=[...]")
    return {name: name for name in wanted} | names.match(wanted, options.named(input), "The Input")


def _reading_only(features: Sequence[str], input: InputOptions) -> InputOptions:
    """Returns the input with only these features and no labels, if any are named."""
    if not features:
        return input
    unused: dict[str, Any] = dict.fromkeys(("label", "weight", "class_weight", "classes", "pad"))
    return dataclasses.replace(input, features=features, **unused)


def _open(input: InputOptions, texts: Sequence[str], cpus: int | None) -> ColumnDataset:
    """Opens the input, with the columns in `texts` as text even where they look like numbers."""
    known = KnownSchema({} if input.transform else dict.fromkeys(texts, STRING))
    return local.open_dataset(input, known=known, cpus=cpus)


def _make_room(input: InputOptions) -> None:
    """Ends idle workers if they hold the CPUs that a Dataset's sort or shuffle would reserve.

    A stream's function may reserve some too. All other tasks reserve none.
    """
    needs_cpus = sources.needs_free_cpus(input)
    if not (needs_cpus or callable(input.source)):
        return
    from raydist.cluster import placement
    from raydist.runtime import connection

    connection.connect()
    if placement.leaves_room_for_data(None):
        return
    idle_workers.close()
    deadline = time.monotonic() + (_RELEASE_SECS if needs_cpus else 1)
    while not placement.leaves_room_for_data(None, cpus=1) and time.monotonic() < deadline:
        time.sleep(0.05)
    if needs_cpus and not placement.leaves_room_for_data(None, cpus=1):
        raise ConfigError(
            "The Dataset's sort, shuffle or join needs a free CPU, and the cluster has none. Call "
            "adapt before the Trainer starts its workers, or after its close()."
        )
