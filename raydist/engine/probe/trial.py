"""`Trial`: one eager call of a step, on a whole batch or on a part that is answered from the whole."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from raydist.engine.comm.communicator import SingleCommunicator
from raydist.engine.comm.peers import Peers
from raydist.engine.model import loss, noise, norms
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.joining import Joining, kind_of
from raydist.engine.types import Function, Gradient, Layer, Nest, Tensor
from raydist.messages import Activations, CallSite, DrawSite, Splitting

_GATHER = "a gather"


class Fed(NamedTuple):
    """What a loss or a metric was called with. A metric's `owner` is its number."""

    owner: Any
    call: Function
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    site: CallSite


class _Answers(Peers):
    """On a whole batch it notes what each collective gives, and on a part it gives that again.

    Attributes:
        handed: What each gather and each metric was given, and the name of the taker.
    """

    def __init__(self, part: noise.Part, whole: "_Answers | None") -> None:
        super().__init__(SingleCommunicator(), None)
        self.noted: list[Nest] = []
        self.handed: list[tuple[str, Nest]] = []
        self.taker = _GATHER
        self._part = part
        self._pending: Iterator[Nest] | None = iter(whole.noted) if whole else None

    def answer(self, value: Nest) -> Nest:
        self.noted.append(value)
        return value if self._pending is None else next(self._pending)

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.handed.append((self.taker, tensors))
        return super().gather(tensors)

    def _all_reduce(self, vector: Tensor, is_fixed: bool) -> Tensor:
        return tf.identity(self.answer(vector))

    def _lay_out(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        shapes, part = self.answer(list(map(tf.shape, tensors))), self._part
        rooms = [int(shape[0]) - len(each) for shape, each in zip(shapes, tensors, strict=True)]
        return shapes, [room * part.first_row // max(part.total - part.rows, 1) for room in rooms]


@dataclasses.dataclass
class _MeasuringPart(noise.Part):
    """It finds each draw's axis of rows from the shape that the draw had for the whole batch."""

    whole: "_MeasuringPart | None" = None
    stacks: bool = False
    shapes: dict[DrawSite, list[int]] = dataclasses.field(default_factory=dict)
    found: dict[DrawSite, noise.Axis] = dataclasses.field(default_factory=dict)
    has_multiples: bool = False

    def find_axis(self, site: DrawSite, shape: tf.TensorShape) -> noise.Axis:
        self.shapes[site] = sizes = shape.as_list()
        if not (self.whole and site in self.whole.shapes):
            return None
        pairs = enumerate(zip(sizes, self.whole.shapes[site], strict=True))
        at = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
        multiple = 1 if at is None or sizes[at] % self.rows else sizes[at] // self.rows
        self.has_multiples |= multiple > 1
        self.found[site] = None if at is None else (at, multiple if self.stacks else 1)
        return self.found[site]


class Trial(Joining):
    """A `Joining` that notes all that passes through it.

    Attributes:
        terms: This call's term of each number that should add up over the parts of a batch.
        added_terms: The values that `add_loss` was given.
        norms: The names of the batch norms that took the batch's statistics.
        gradients: Each one that was taken, with its source.
        states: The metrics' variables after the call, by metric.
    """

    part: _MeasuringPart
    peers: _Answers

    def __init__(
        self,
        built: BuiltModel,
        splitting: Splitting,
        span: range,
        whole: "Trial | None",
        *,
        stacks: bool,
        is_constant: bool,
    ) -> None:
        total = whole.part.total if whole else len(span)
        part = _MeasuringPart(
            span.start, len(span), total, built.seeds.names, {}, is_constant, True
        )
        part.whole, part.stacks = whole.part if whole else None, stacks
        super().__init__(
            built, splitting, part, _Answers(part, whole.peers if whole else None), set()
        )
        self.whole, self.share = whole, len(span) / total
        self.microbatch = loss.of_rows(len(span), self.share, self.peers.answer)
        self.terms: dict[Any, float] = {}
        self.added_terms: dict[tuple[int, int], float] = {}
        self.activations: Activations = {}
        self.losses: list[Fed] = []
        self.metrics: list[Fed] = []
        self.norms: list[str] = []
        self.gradients: list[tuple[object, Gradient]] = []
        self.states: dict[int, list[Tensor]] = {}
        self.has_sparse = self._is_in_metric = False
        self.own_call: Any = None

    def loss(self, original: Function, owner: keras.Loss, /, *args: Any, **kwargs: Any) -> Tensor:
        if not self._is_in_metric:
            call, site = functools.partial(original, owner), self._next_call(kind_of(owner))
            self.losses.append(Fed(owner, call, (args, kwargs), site))
        self.peers.taker = f"the loss {owner.name!r}"
        try:
            return super().loss(original, owner, *args, **kwargs)
        finally:
            self.peers.taker = _GATHER

    def metric(self, original: Function, number: int, /, *args: Any, **kwargs: Any) -> object:
        if self._is_in_metric:
            self._count_call(number)
            return original(*args, **kwargs)
        self.metrics.append(Fed(number, original, (args, kwargs), self._next_call(number)))
        name = self.built.metrics.each[number].name
        self.peers.handed.append((f"the metric {name!r}", (args, kwargs)))
        self._is_in_metric = True
        try:
            return super().metric(original, number, *args, **kwargs)
        finally:
            self._is_in_metric = False

    def as_mean(self, site: tuple[int, int], term: Tensor) -> Tensor:
        self.added_terms[site] = float(tf.reduce_sum(tf.cast(term, tf.float64)))
        return super().as_mean(site, term)

    def moments(self, original: Function, norm: Layer, inputs: Tensor, mask: Tensor) -> Nest:
        """Always the whole batch's. That local ones differ needs no measuring."""
        self.norms.append(norm.name)
        return norms.moments(original, norm, inputs, mask, self.peers)

    def _next_call(self, taker: str | int) -> CallSite:
        return taker, self._calls[taker] + 1
