"""A user's `input_fn` on one worker: sharding its dataset, and pulling batches ahead of the step."""

import contextlib
import inspect
import threading
import time
import zlib
from collections.abc import Sequence

import tensorflow as tf

from raydist import checks
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import tf_data_compat
from raydist.engine.inputs import fingerprints
from raydist.engine.inputs.batches import rows_in
from raydist.engine.inputs.caches import Caches, ProbeCaches
from raydist.engine.inputs.elements import Elements, leaves_of
from raydist.engine.inputs.epochs import Epochs
from raydist.engine.inputs.iterators import DatasetPass
from raydist.engine.types import Dataset, Nest, Tensor
from raydist.errors import ConfigError, InputError
from raydist.log import quiet_start
from raydist.messages import CONTEXT, InputFn, PipelineInfo, Pulled
from raydist.recipe.phases import Fingerprint

_Policy = tf.data.experimental.AutoShardPolicy
_BY_POLICY = {_Policy.DATA: "data", _Policy.FILE: "file", _Policy.OFF: "off", _Policy.AUTO: "auto"}
_FORMS = "features, (features, labels) or (features, labels, weights)"


class _Context(tf.distribute.InputContext):  # type: ignore[misc]
    """TensorFlow's context, with an error that gives the fix."""

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        replicas: int = self.num_replicas_in_sync
        if global_batch_size % replicas:
            raise InputError(
                f"The input_fn asks to divide a batch of {global_batch_size} among {replicas} "
                f"replicas. Make it a multiple of {replicas}, or take no context and end in "
                f".batch({global_batch_size}), which raydist splits unevenly."
            )
        return global_batch_size // replicas


class _PulledElements(Elements):
    """`Elements` that are pulled from a dataset in one graph."""

    def __init__(self, spec: Nest) -> None:
        for leaf in tf.nest.flatten(spec):
            shape = getattr(leaf, "shape", tf.TensorShape([1]))
            if isinstance(leaf, tf.data.DatasetSpec) or not shape.rank:
                raise InputError(
                    f"The input_fn yields {leaf}, which has no batch axis. End the pipeline in "
                    ".batch(n), and give py_function results a shape with tf.ensure_shape."
                )
        if isinstance(spec, tuple) and not 1 <= len(spec) <= 3:
            raise InputError(f"The input_fn must yield {_FORMS}; got a tuple of {len(spec)}.")
        super().__init__(spec)
        self.pull = tf.function(self._pull, autograph=False)

    def _pull(self, iterator: tf.data.Iterator, count: Tensor, stand_in: list[Tensor]) -> Nest:
        """Up to `count` batches that fit `signature`, and the rows in each."""

        def written(at: Tensor, arrays: Nest, leaves: list[Tensor]) -> Nest:
            values = [tf.reshape(leaf, [-1]) for leaf in leaves]
            values += [tf.shape(leaf, tf.int64) for leaf in leaves]
            values.append(rows_in(self.assembled(leaves))[None])
            return [array.write(at, value) for array, value in zip(arrays, values, strict=True)]

        def body(at: Tensor, _: Tensor, arrays: Nest) -> Nest:
            found = iterator.get_next_as_optional()

            def with_next() -> Nest:
                return written(at, arrays, leaves_of(found.get_value()))

            return at + 1, found.has_value(), tf.cond(found.has_value(), with_next, lambda: arrays)

        width = len(self.leaves)
        dtypes = [leaf.dtype for leaf in self.leaves] + [tf.int64] * (width + 1)
        arrays = [
            tf.TensorArray(t, 0, True, infer_shape=False, element_shape=[None]) for t in dtypes
        ]
        start = (tf.constant(1), tf.constant(True), written(0, arrays, stand_in))
        arrays = tf.while_loop(
            lambda at, more, _: more & (at <= count), body, start, parallel_iterations=1
        )[2]
        *joined, rows = [array.concat() for array in arrays]
        packed = []
        for leaf, values, shapes in zip(self.leaves, joined, joined[width:], strict=False):
            shapes = tf.reshape(shapes, [tf.size(rows), leaf.shape.rank])
            packed.append((values, tf.pad(tf.cumsum(tf.reduce_prod(shapes, 1)), [[1, 0]]), shapes))
        return packed, rows[1:]


class Pipeline:
    """One worker's share of an `input_fn`'s dataset. Each epoch begins with a new call of that."""

    def __init__(self, source: InputFn, replicas: Replicas) -> None:
        self._source, self._replicas = source, replicas
        self._epochs = Epochs(source)
        self._workers, self._rank = replicas.count // replicas.local, replicas.rank
        self._pass: DatasetPass | None = None
        self._latest: Dataset | None = None
        self._pulling = threading.Lock()
        takes_context = "context" in inspect.signature(source.fn).parameters
        if takes_context and source.shard not in ("auto", "off"):
            raise ConfigError(
                f"An input_fn that takes a context shards for itself, so shard={source.shard!r} "
                "would shard its data twice. Leave shard out."
            )
        # The first pipeline has rows if any has, so every worker takes its sample from that.
        probe = ProbeCaches()
        dataset = self._dataset(0, 0, probe)
        self.elements = _PulledElements(dataset.element_spec)
        batch_size = None if takes_context else _batch_size(dataset)
        shard, first = (CONTEXT, None) if takes_context else self._choose_shard(dataset, batch_size)
        is_whole = shard in ("data", "off")
        self._caches = Caches(self._rank, 1 if is_whole else self._workers)
        if probe.are_used and (is_whole or (takes_context and not self._rank)):
            # A shuffle reads far ahead for the sample, which may well fill the cache.
            dataset = self._dataset(0, 0, self._caches)
        self.sample = _first_batch(dataset) if first is None else first
        if self.sample is None:
            raise InputError(
                "The input_fn yields no rows" + (" for pipeline 0." if takes_context else ".")
            )
        if not (takes_context or batch_size):
            _check_batched(self.sample)
        self._stand_in = leaves_of(self.sample)
        is_endless = bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)
        self.info = PipelineInfo(shard, batch_size, repr(dataset.element_spec), is_endless)

    def has_cached(self, source: InputFn) -> bool:
        """Whether it has caches that are still good for `source`."""
        return source.key is not None and source.key == self._source.key and self._caches.are_used

    def is_of_call(self, source: InputFn) -> bool:
        """Whether the same call of the Trainer has opened it."""
        own = self._source.key
        return own is None or source.key is None or own[0] == source.key[0]

    def close(self) -> None:
        """Frees its caches. The sample stays, since the model may have been built on it."""
        with self._pulling:
            self._end_pass()
            self._caches.close()
            self._latest = None

    def fingerprint(self) -> Fingerprint:
        """Describes the dataset that was built last, which has the same rows in each epoch."""
        return fingerprints.of_input_fn(self._source, lambda: self._latest)

    def start(self, epoch: int, skip: int) -> None:
        self._end_pass()  # It may be writing a file cache.
        dataset = self._dataset(epoch, self._rank, self._caches)
        if self.info.shard == "file":
            dataset = self._by_file(dataset, self._rank)
        with tf.device("CPU:0"):
            self._pass = DatasetPass(_with_rows(dataset).skip(skip))

    def pull(self, count: int) -> tuple[list[Nest], Pulled]:
        """Up to `count` more batches, for each local replica, and what the driver needs of them."""
        started = time.monotonic()
        with self._pulling, tf.device("CPU:0"):
            current = self._pass
            assert current is not None
            packed, rows = self.elements.pull(current.iterator, tf.constant(count), self._stand_in)
            current.is_done = len(rows) < count
        size = sum(_bytes_in(values) for values, _, _ in packed)
        seconds, fingerprint = time.monotonic() - started, self._label_checksum(packed)
        pulled = Pulled(rows.numpy(), size, seconds, fingerprint, self._epochs.is_unsteady)
        to_device = self.elements.suits_device if self._source.prefetch_to_device else ()
        return self._replicas.place(packed, to_device), pulled

    def stand_in(self) -> list[Nest]:
        """Only the sample, packed as `pull` would."""
        with tf.device("CPU:0"):
            iterator = iter(tf.data.Dataset.from_tensors(self.sample))
            pull = _PulledElements(iterator.element_spec).pull
            packed, _ = pull(iterator, tf.constant(0), self._stand_in)
        return self._replicas.place(packed)

    def _end_pass(self) -> None:
        current, self._pass = self._pass, None
        if current:
            current.close()

    def _label_checksum(self, packed: Sequence[Nest]) -> int:
        """Of the labels, which random augmentation leaves alone."""
        spec = self.elements.spec
        at = len(leaves_of(spec[0])) if isinstance(spec, tuple) else len(packed)
        if self.info.shard != "data" or self._workers == 1 or at == len(packed):
            return 0
        values, offsets, _ = packed[at]
        labels = values.numpy()[int(offsets[1]) :]
        return zlib.crc32(b"".join(labels) if labels.dtype == object else labels.tobytes())

    def _dataset(self, epoch: int, pipeline: int, caches: Caches) -> Dataset:
        context = _Context(self._workers, pipeline, self._replicas.count)
        self._latest = self._epochs.dataset(epoch, context, caches)
        return self._latest

    def _choose_shard(self, dataset: Dataset, batch_size: int | None) -> tuple[str, Nest]:
        """The way to shard, and a batch if it took one to find out."""
        shard = self._source.shard
        if shard == "auto":
            policy = dataset.options().experimental_distribute.auto_shard_policy
            if policy not in _BY_POLICY:
                raise ConfigError(
                    f"raydist can't honour {policy}. Take a context, and shard with that."
                )
            shard = _BY_POLICY[policy]
        if shard not in ("auto", "file"):
            return shard, None
        # One worker sees the same batches either way, and "data" may resume on more.
        if self._workers == 1:
            return "data", None
        # By file a step is made of parts of several batches, which is the same only at one size.
        if shard == "auto" and batch_size is None:
            return "data", None
        with quiet_start():
            try:
                # Only a worker that gets a file checks that there are enough for all.
                return "file", _first_batch(self._by_file(dataset, 0))
            except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError) as error:
                cause = error.message.split("}} ", 1)[-1].partition(". If you")[0]
        if shard == "auto":
            return "data", None
        raise InputError(
            f'shard="file" needs a pipeline that reads at least one file for each of the '
            f'{self._workers} workers. Use shard="data". TensorFlow says: {cause}'
        )

    def _by_file(self, dataset: Dataset, rank: int) -> Dataset:
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = _Policy.FILE
        with tf.device("CPU:0"):
            return tf_data_compat.auto_shard(dataset.with_options(options), self._workers, rank)


def _bytes_in(values: Tensor) -> int:
    if values.dtype == tf.string:
        return int(tf.reduce_sum(tf.cast(tf.strings.length(values), tf.int64)))
    return int(len(values) * values.dtype.size)


def _with_rows(dataset: Dataset) -> Dataset:
    has_rows = tf.autograph.experimental.do_not_convert(lambda *element: rows_in(element) > 0)
    with tf.device("CPU:0"):
        return dataset.filter(has_rows)


def _first_batch(dataset: Dataset) -> Nest:
    with contextlib.closing(DatasetPass(_with_rows(dataset))) as current:
        return next(current.iterator, None)


def _batch_size(dataset: Dataset) -> int | None:
    size = tf_data_compat.batch_size(dataset)
    return size if size > 0 else None


def _check_batched(sample: Nest) -> None:
    """Where no stage shows the batching, a single row gives itself away by its first axes."""
    parts = [part for part in tf.nest.flatten(sample) if part is not None]
    if len({int(rows_in(part)) for part in parts}) > 1:
        raise InputError(
            f"The input_fn yields the shapes {checks.listed(tuple(part.shape) for part in parts)}, "
            "which share no batch axis. End the pipeline in .batch(n), with n the rows of one step "
            "over all workers."
        )
