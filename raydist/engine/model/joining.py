"""Joins a micro-batch to the others wherever a model needs the whole batch."""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.comm.communicator import current
from raydist.engine.comm.peers import Peers, can_gather
from raydist.engine.compat import keras_compat
from raydist.engine.model import inlining, loss, noise, norms
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.metrics import is_summed
from raydist.engine.types import Function, Layer, Metric, Nest, Tensor
from raydist.errors import ModelError
from raydist.messages import CallSite, Splitting

INEXACT = "the result depends on how batches are cut: "
# Users can't put a `gather` into these.
_MIXERS = [getattr(keras.layers, name, None) for name in ("MixUp", "CutMix", "Mosaic")]
_current = threading.local()


class Joining:
    """What one micro-batch does in batch norm, and in the losses and metrics that don't split.

    Attributes:
        peers: `None` if no collective can run in the middle of this step.
    """

    def __init__(
        self,
        built: BuiltModel,
        splitting: Splitting,
        part: noise.Part,
        peers: Peers | None,
        notes: set[str],
    ) -> None:
        self.built, self.splitting, self.part, self.peers = built, splitting, part, peers
        self._notes, self._added = notes, collections.Counter[int]()
        self._calls = collections.Counter[str | int]()
        self._graph = tf.compat.v1.get_default_graph()

    def gather(self, values: Nest) -> Nest:
        """With their Keras masks. What has no rows is left as it is."""
        if self.peers is None:
            raise ModelError(f"gather can't be honoured with {self.built.obstacle}. Leave one out.")
        leaves = tf.nest.flatten(values)
        found = [leaf for leaf in leaves if self._has_rows(leaf)]
        masks = list(map(keras_compat.get_mask, found))
        tensors = {id(each): each for each in (*found, *masks) if each is not None}
        joined = self.peers.gather(list(tensors.values())) if tensors else []
        whole = dict(zip(tensors, joined, strict=True))
        for leaf, mask in zip(found, masks, strict=True):
            keras_compat.set_mask(whole[id(leaf)], whole.get(id(mask)))
        return tf.nest.pack_sequence_as(values, [whole.get(id(leaf), leaf) for leaf in leaves])

    def loss(self, original: Function, owner: keras.Loss, /, *args: Any, **kwargs: Any) -> Tensor:
        if self._count_call(kind := kind_of(owner)) in self.splitting.whole_calls:
            value = self._as_whole(original, owner, *args, **kwargs)
            return value if value.shape.rank else self._own_share(value)
        if kind in self.splitting.losses and self._can_join(f"the loss {owner.name!r}"):
            return self._own_share(self._on_whole(original, owner, *args, **kwargs))
        return original(owner, *args, **kwargs)

    def compute_loss(
        self, original: Function, /, x: Nest = None, *args: Any, **kwargs: Any
    ) -> Nest:
        if not (self.splitting.compute_loss and self._can_join("compute_loss")):
            return original(x, *args, **kwargs)
        if self.splitting.compute_loss == "all":
            return self._own_share(self._on_whole(original, x, *args, **kwargs))
        return self._own_share(self._on_whole(functools.partial(original, x), *args, **kwargs))

    def metric(self, original: Function, number: int, /, *args: Any, **kwargs: Any) -> object:
        metric = self.built.metrics.each[number]
        if self._count_call(number) in self.splitting.whole_calls and self.peers:
            result = self._as_whole(original, *args, **kwargs)
        elif number in self.splitting.metrics and self._can_join(f"the metric {metric.name!r}"):
            result = self._on_whole(original, *args, **kwargs)
        else:
            return original(*args, **kwargs)
        # The replicas' copies are summed, so only the first may hold the state.
        for copy in map(copies.of, filter(is_summed, metric.variables)):
            copy.assign(tf.where(current.id == 0, copy, tf.zeros_like(copy)))
        return result

    def mixed(self, original: Function, layer: Layer, data: Nest, training: bool = True) -> Nest:
        """Of an augmentation that blends each row with another."""
        if self.built.obstacle or not (training and self._can_join(f"the layer {layer.name!r}")):
            return original(data, training=training)
        return tf.nest.map_structure(self._own_share, self._on_whole(original, data, training=True))

    def added(self, original: Function, layer: Layer, loss: Nest) -> None:
        original(layer, tf.nest.map_structure(functools.partial(self._added_term, layer), loss))

    def as_mean(self, site: tuple[int, int], term: Tensor) -> Tensor:
        """Of an `add_loss` term."""
        if site not in self.splitting.sums or not (microbatch := loss.current_microbatch()):
            return term
        term = term if term.dtype.size >= 4 else tf.cast(term, tf.float32)
        return term * tf.cast(tf.math.reciprocal_no_nan(microbatch.share), term.dtype)

    def moments(self, original: Function, norm: Layer, inputs: Tensor, mask: Tensor) -> Nest:
        is_global = self.built.has_global_norms
        is_asked = norm.synchronized and (mask is None or is_global)
        is_asked |= is_global and self.built.config.batch_norm == "global"
        fix = ', or if all workers always go the same way, give Config(batch_norm="global")'
        if self.peers and (
            is_asked or (is_global and self._can_join(f"batch norm {norm.name!r}", fix))
        ):
            return norms.moments(original, norm, inputs, mask, self.peers)
        return original(norm, inputs, mask)

    def _added_term(self, layer: Layer, term: Tensor) -> Tensor:
        number = self.built.layer_numbers.get(id(layer), -1)
        self._added[number] += 1
        return self.as_mean((number, self._added[number]), term)

    def _count_call(self, taker: str | int) -> CallSite:
        self._calls[taker] += 1
        return taker, self._calls[taker]

    def _can_join(self, what: str, other_fix: str = "") -> bool:
        """A collective in a branch that some workers don't take would wait for ever."""
        is_nested = tf.compat.v1.get_default_graph() is not self._graph
        if self.peers and is_nested:
            self._notes.add(
                f"{INEXACT}{what} is inside an `if` or a loop on tensors, and sees only its part of "
                f"a batch. Move it out{other_fix}"
            )
        return bool(self.peers) and not is_nested

    def _has_rows(self, value: Any) -> bool:
        is_open = tf.is_symbolic_tensor(self.part.rows)
        return can_gather(value) and not (is_open and value.shape[0] is not None)

    def _on_whole(self, fn: Function, /, *args: Any, **kwargs: Any) -> Nest:
        args, kwargs = self.gather((args, kwargs))
        return self._as_whole(fn, *args, **kwargs)

    def _as_whole(self, fn: Function, /, *args: Any, **kwargs: Any) -> Nest:
        with joined(None), loss.computing(loss.of_rows(self.part.total)):
            return fn(*args, **kwargs)

    def _own_share(self, value: Tensor) -> Tensor:
        """Of what all replicas have computed alike."""
        if value.shape.rank:
            each = tf.shape(value)[0] // self.part.total
            return tf.gather(value, each * self.part.first_row + tf.range(each * self.part.rows))
        microbatch = loss.current_microbatch()
        is_term = microbatch and microbatch.as_term
        return value * tf.cast(microbatch.share, value.dtype) if microbatch and is_term else value


def kind_of(owner: keras.Loss) -> str:
    """A step may make its losses anew in each call, so they go by their code."""
    fn = getattr(owner, "fn", None)
    fn = getattr(fn, "func", fn)
    return f"{type(owner).__qualname__} {getattr(fn, '__qualname__', type(fn).__qualname__)}"


def current_joining() -> Joining | None:
    return getattr(_current, "joining", None)


@contextlib.contextmanager
def joined(joining: Joining | None) -> Iterator[None]:
    """With `None`, the rows in here are the whole batch."""
    before, _current.joining = current_joining(), joining
    try:
        with noise.drawing(joining.part if joining else None):
            yield
    finally:
        _current.joining = before


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """For code in which no collective can run."""
    if (joining := current_joining()) is None:
        yield
        return
    peers, joining.peers = joining.peers, None
    try:
        yield
    finally:
        joining.peers = peers


@contextlib.contextmanager
def weighted(weight: Tensor) -> Iterator[None]:
    """Around a gradient that will be summed over replicas with this factor."""
    if (joining := current_joining()) and joining.peers:
        joining.peers.weight = weight
    try:
        yield
    finally:
        if joining and joining.peers:
            joining.peers.weight = None


@contextlib.contextmanager
def intercepting(built: BuiltModel, splitting: Splitting) -> Iterator[None]:
    """Around all replicas' code. Each then says what it has `joined`."""
    numbers = {id(metric): number for number, metric in enumerate(built.metrics.each)}

    def update(metric: Metric, original: Function, /, *args: Any, **kwargs: Any) -> object:
        if joining := current_joining():
            return joining.metric(original, numbers[id(metric)], *args, **kwargs)
        return original(*args, **kwargs)

    def compute_loss(_: object, original: Function, /, *args: Any, **kwargs: Any) -> Nest:
        return _passed_to("compute_loss")(original, *args, **kwargs)

    def mix(layer: Layer, original: Function, /, *args: Any, **kwargs: Any) -> Nest:
        if joining := current_joining():
            return joining.mixed(original, layer, *args, **kwargs)
        return original(*args, **kwargs)

    mixers = [layer for layer in built.resolved.layers if type(layer) in _MIXERS]
    models = [built.model] if splitting.compute_loss else []
    with (
        noise.patched(),
        keras_compat.patched_batch_users(*map(_passed_to, ("loss", "added", "moments"))),
        keras_compat.patched_methods(built.metrics.each, "update_state", update),
        keras_compat.patched_methods(models, "compute_loss", compute_loss),
        keras_compat.patched_methods(mixers, "call", mix),
        inlining.inlined(lambda: current_joining() and not splitting.is_plain),
    ):
        yield


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def gather(tensor: Tensor) -> Tensor:
    tensor = tf.convert_to_tensor(tensor) if isinstance(tensor, keras.Variable) else tensor
    if isinstance(tensor, keras.KerasTensor):
        raise ModelError("Call raydist.gather inside a layer, a loss or a step.")
    if not can_gather(tensor):
        raise ModelError(f"gather takes a dense tensor of numbers, with rows; got {tensor!r:.80}.")
    if (joining := current_joining()) is None:
        return tensor
    return joining.peers.gather([tensor])[0] if joining.peers else joining.gather(tensor)


def _passed_to(method: str) -> Function:
    def call(original: Function, /, *args: Any, **kwargs: Any) -> Nest:
        if joining := current_joining():
            return getattr(joining, method)(original, *args, **kwargs)
        return original(*args, **kwargs)

    return call
