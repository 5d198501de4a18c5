"""Tries a model's own step on a few rows, to tell its means over rows from its sums."""

import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from raydist import checks
from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat
from raydist.engine.inputs.batches import map_present, rows_in, rows_of
from raydist.engine.model import loss, noise
from raydist.engine.model.built import BuiltModel
from raydist.engine.step import own_code
from raydist.engine.step.own_code import GRADIENT, Site
from raydist.engine.types import Gradient, Nest, Optimizer, Tensor, Variable
from raydist.errors import ModelError

_ROWS = 6
# Twice the rows give twice a sum. A penalty on weights that is added to it takes a little from that.
_SUM_RATIO = 1.8


@dataclasses.dataclass
class Findings:
    """Which of a step's numbers are sums, and what the user should be warned of."""

    sums: dict[Site, bool] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)


class _TrialCall(own_code.Call):
    """A call on part of a batch, which gets the gradients of the call on the `whole`."""

    def __init__(
        self, microbatch: loss.Microbatch, sums: dict[Site, bool], whole: "_TrialCall | None"
    ) -> None:
        super().__init__(microbatch)
        self.values: dict[Site, float] = {}
        self.grads: dict[Site, list[Gradient]] = {}
        self.reduced: list[Site] = []
        self._sums, self._whole = sums, whole

    def is_sum(self, site: Site, value: Tensor) -> bool | None:
        self.values[site] = part = float(value)
        whole = self._whole.values.get(site) if self._whole else None
        if whole and part and math.isfinite(whole / part):
            self._sums.setdefault(site, whole / part > _SUM_RATIO)
        return self._sums.get(site)

    def all_reduce(self, site: Site, grads: list[Gradient], weight: Tensor) -> list[Gradient]:
        self.reduced += [site] if grads else []
        return (self._whole or self).grads.setdefault(site, grads)

    def apply(self, optimizer: Optimizer, grads: list[Gradient], weights: list[Variable]) -> None:
        pass

    def term(self, site: Site) -> float:
        share = 1.0 if self._sums.get(site) else float(self.microbatch.share)
        return share * self.values.get(site, math.nan)


def run(built: BuiltModel, *, training: bool) -> Findings:
    """It changes nothing, and needs no other worker. All of them find the same."""
    found, name = Findings(), "train_step" if training else "test_step"
    step = f"{type(built.model).__name__}.{name}"
    try:
        inexact, unknown = _compare(built, name, found.sums)
    except ModelError:
        raise
    except Exception as error:
        # If the step is wrong, tracing it says so. It may only be unfit for so few rows.
        inexact, unknown = [], [f"it fails on {_ROWS} rows: {str(error).strip()[:120]}"]
    if inexact:
        found.notes.append(
            f"the result depends on how batches are cut: in {step}, {checks.listed(inexact, 3)} is "
            "neither a mean nor a sum over rows. A masked or weighted mean is exact if it is a "
            "keras.losses.Loss with reduction='mean_with_sample_weight'"
        )
    if unknown and training:
        found.notes.append(
            f"the losses of {step} are taken to be means over rows. That could not be checked, "
            f"since {unknown[0]}"
        )
    return found


def _compare(built: BuiltModel, name: str, sums: dict[Site, bool]) -> tuple[list[str], list[str]]:
    """The batch is some rows twice, so that a half has the batch norm statistics of the whole."""
    half = rows_of(built.example.element, 0, _ROWS)
    rows = int(rows_in(half))

    def call(element: Nest, total: loss.Total, whole: _TrialCall | None) -> _TrialCall:
        count = tf.cast(rows_in(element), tf.int32)
        trial = _TrialCall(loss.Microbatch(count, count / (2 * rows), total), sums, whole)
        _try(built, name, trial, element)
        return trial

    divisors: list[Tensor] = []
    whole = call(map_present(_twice, half), loss.recorder(divisors), None)
    cuts: list[Sequence[Nest]] = [[half]]
    if rows > 2 and not built.resolved.batch_norms:
        cuts.append([rows_of(half, 0, 2), rows_of(half, 2, rows)])
    narrow = any("16" in layer.compute_dtype for layer in built.resolved.layers)
    inexact = []
    for parts in cuts:
        calls = [call(part, loss.replayer(divisors), whole) for part in parts]
        if any(set(each.reduced) != set(whole.reduced) for each in calls):
            raise ModelError(
                f"{type(built.model).__name__}.{name} takes gradients by variables for each row, or "
                "only for some batches. Workers have other rows, and would not take them together. "
                "Take them of the whole batch, and put a condition into the loss: tf.where(...)."
            )
        for site, value in whole.values.items():
            added = 2 * sum(each.term(site) for each in calls)
            is_close = math.isclose(value, added, rel_tol=0.02 if narrow else 1e-4, abs_tol=1e-5)
            if math.isfinite(value - added) and not is_close:
                inexact.append(site[0])
    unknown = [site for site in whole.values if site[0] == GRADIENT and site not in sums]
    return list(dict.fromkeys(inexact)), ["one is 0 on the first rows"] * bool(unknown)


def _try(built: BuiltModel, name: str, trial: _TrialCall, element: Nest) -> None:
    reached = built.resolved.reached
    attributes = reached.attributes()
    # No update is applied, and the slots are as large as the model.
    slots = {id(slot) for slot in built.variables.groups["optimizer"].values() if slot.shape.rank}
    try:
        with (
            copies.restoring([v for v in built.all_variables if id(v) not in slots]),
            copies.alone(built.all_variables, 0),
            keras_compat.using_global_seed_generator(built.seeds.generator),
            own_code.intercepting(built.resolved),
            noise.patched(),
            noise.drawing(None),
        ):
            trial.run(getattr(built.model, name), element)
    finally:
        reached.set_attributes(attributes)


def _twice(tensor: Tensor) -> Tensor:
    is_sparse = isinstance(tensor, tf.SparseTensor)
    return tf.sparse.concat(0, [tensor, tensor]) if is_sparse else tf.concat([tensor, tensor], 0)
