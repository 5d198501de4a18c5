"""Infers the order of a `tf.data` pipeline's rows from its stages, without a pass over it."""

import re
import zlib
from collections.abc import Iterable

import tensorflow as tf

from raydist.engine.compat import tf_data_compat
from raydist.engine.compat.tf_compat import op_nodes
from raydist.engine.compat.tf_data_compat import all_stages, stage_kind, stage_ops
from raydist.engine.inputs import blocks
from raydist.engine.inputs.batches import leaves_of
from raydist.engine.types import Dataset, Tensor
from raydist.messages import PipelineSources

# So many of a tensor's rows, and of a generator's values, show whether their order differs.
_ROWS_COMPARED = 256
_VALUES_COMPARED = 16
_READER = re.compile("(TFRecord|TextLine|FixedLengthRecord|CSV)Dataset")
# Stages and arguments that may depend on the machine, and change no row.
_FOR_SPEED = re.compile("Cache|Snapshot|Prefetch|prefetch|parallel|buffer_output")
_BY_POSITION = ("Take", "Skip", "TakeWhile", "Shard")


def sources(dataset: Dataset) -> PipelineSources:
    """Returns the facts that workers must agree on, if each is to take a part of the same rows."""
    stages = all_stages(dataset)
    generated = 0
    for stage in stages:
        if "GeneratorDataset" in stage_ops(stage):
            for element in stage.take(_VALUES_COMPARED):
                generated = blocks.checksum(leaves_of(element), generated)
    shards = [stage for stage in stages if stage_kind(stage) == "Shard"]
    is_racy = _may_reorder(dataset, _before(shards))
    return PipelineSources(_tensor_checksum(stages), generated, bool(shards), is_racy)


def has_fixed_file_order(dataset: Dataset) -> bool:
    """Returns whether the pipeline opens its files in an order that no thread race can change."""
    return not _may_reorder(dataset, _before(_readers(dataset)))


def picks_by_position(dataset: Dataset) -> bool:
    """Returns whether the pipeline picks its files' rows by position, as `take` and `skip` do.

    A worker that reads only some of the files would pick other rows.
    """
    names = set(map(id, _before(_readers(dataset))))
    return any(stage_kind(x) in _BY_POSITION and id(x) not in names for x in all_stages(dataset))


def must_end(dataset: Dataset) -> bool:
    """Returns whether the pipeline's stages prove that it is finite."""
    stages = all_stages(dataset)
    kinds = {name for stage in stages for name in (stage_kind(stage), *stage_ops(stage))}
    may_go_on = any(re.match("Repeat|Generator|Random$|RandomDataset", kind) for kind in kinds)
    return bool(dataset.cardinality() >= 0) or not may_go_on


def order_checksum(dataset: Dataset) -> int | None:
    """Returns a checksum of all that decides the order of a pipeline with unrepeatable values.

    A parallel `map` that draws noise gives other values whatever the seed, so a checksum of its
    batches says nothing of its rows. The result is `None` for other pipelines, and where the stages
    don't determine the order.
    """
    stages = all_stages(dataset)
    drawing = [stage for stage in stages if any(map(_draws, stage_ops(stage)))]
    if not any(map(tf_data_compat.determinism, drawing)) or _may_reorder(dataset, stages):
        return None
    for stage in stages:
        kind = stage_kind(stage)
        tensors = tf_data_compat.stage_tensors(stage)
        has_no_seed = "seed" in tensors and not (tensors["seed"][0] or tensors["seed2"][0])
        is_open = any(re.search("PyFunc|Shuffle.*Dataset", op) for op in stage_ops(stage))
        if has_no_seed or is_open or kind == "Filter" or (stage in drawing and kind != "Map"):
            return None
    return _tensor_checksum(stages)


def first_rows_checksum(tensors: Iterable[Tensor], total: int = 0) -> int:
    """Adds the first rows of each tensor that holds plain values to a checksum."""
    for tensor in (x for x in tensors if x.dtype not in (tf.resource, tf.variant)):
        first = tensor[:_ROWS_COMPARED] if tensor.shape.rank else tensor
        total = zlib.crc32(tf.io.serialize_tensor(first).numpy(), total)
    return total


def _draws(op: str) -> bool:
    return bool(re.search("Random|TruncatedNormal|Multinomial|SampleDistorted", op))


def _readers(dataset: Dataset) -> list[Dataset]:
    """Returns the stages whose functions open files."""
    return [stage for stage in all_stages(dataset) if any(map(_READER.match, stage_ops(stage)))]


def _before(stages: list[Dataset]) -> list[Dataset]:
    """Returns all stages that these stages read from, directly or not."""
    return [earlier for stage in stages for earlier in all_stages(stage)[1:]]


def _may_reorder(dataset: Dataset, stages: list[Dataset]) -> bool:
    """Returns whether one of these stages yields its elements in the order they get ready."""
    loose = {"false", "default"} if dataset.options().deterministic is False else {"false"}
    return any(tf_data_compat.determinism(stage) in loose for stage in stages)


def _tensor_checksum(stages: list[Dataset]) -> int:
    """Returns a checksum of the stages' tensors' first rows, and of their functions' constants."""
    total = 0
    for stage in (stage for stage in stages if not _FOR_SPEED.search(stage_kind(stage))):
        given = tf_data_compat.stage_tensors(stage)
        tensors = [x for name in given if not _FOR_SPEED.search(name) for x in given[name]]
        for graph in tf_data_compat.stage_graphs(stage):
            tensors += graph.external_captures
            for node in (node for node in op_nodes(graph) if node.op == "Const"):
                total = zlib.crc32(node.attr["value"].SerializeToString(), total)
        total = first_rows_checksum(tensors, total)
    return total
