"""Finds what in a model depends on how a batch is cut, so that the user can be told once."""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from raydist import checks
from raydist.engine import keras_private, loss
from raydist.engine import model as models
from raydist.engine.network import Network
from raydist.errors import ModelError


class _Terms(NamedTuple):
    total: float
    added: float
    compiled: float
    couples_rows: bool


def find(network: Network, batch: Any) -> tuple[str, ...]:
    """The limits that apply. A `compute_loss` that would come out wrong is refused."""
    if network.slots == 1:
        return ()
    layers = keras_private.all_layers(network.model)
    norms = [
        layer
        for layer in layers
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]
    local = [layer.name for layer in norms if not layer.synchronized or network.parts > 1]
    noisy = [layer.name for layer in layers if _draws_noise(layer)]
    found = []
    if local:
        fix = "" if network.parts > 1 else "; synchronized=True makes it exact"
        found.append(f"batch norm in {checks.listed(local, 3)} sees only its part of a batch{fix}")
    if noisy:
        found.append(f"each part of a batch draws its own noise in {checks.listed(noisy, 3)}")
    return (*found, *_probe_loss(network, batch))


def _draws_noise(layer: Any) -> bool:
    # Recurrent and attention layers hold a generator even with their dropout off.
    rates = [getattr(layer, name, None) for name in ("dropout", "recurrent_dropout")]
    is_off = rates[0] == 0 and not rates[1]
    return bool(keras_private.own_seed_generators(layer)) and not is_off


def _probe_loss(network: Network, batch: Any) -> list[str]:
    """Compares the loss of a batch that holds each row twice with what its halves add up to."""
    doubled = keras.tree.map_structure(lambda x: None if x is None else tf.concat([x, x], 0), batch)
    with network.replicas.alone(network.everything, 0), network.dry():
        whole = _terms(network.model, doubled, parts=1)
        halves, again = (_terms(network.model, batch, parts=2) for _ in range(2))
    narrow = any("16" in layer.compute_dtype for layer in keras_private.all_layers(network.model))
    # Noise hides all but a gross difference, and 16-bit rounding a small one.
    tolerance = 0.3 if halves != again else 0.02 if narrow else 1e-4

    def differs(name: str) -> bool:
        one, other = getattr(whole, name), getattr(halves, name)
        return math.isfinite(one) and not math.isclose(one, other, rel_tol=tolerance, abs_tol=1e-6)

    found = []
    if whole.couples_rows or differs("compiled"):
        found.append("a loss couples the rows of a batch, and sees only its part of them")
    if differs("added"):
        found.append("an add_loss term is not a mean over rows; a mean would be exact")
    if found or not differs("total"):
        return found
    if models.overrides(network.model, "compute_loss"):
        raise ModelError(
            f"{type(network.model).__name__}.compute_loss grows with the number of rows, so the "
            "parts of a batch would not add up to the whole. Return a mean over rows "
            "(keras.ops.mean), or take a sum through a keras.losses.Loss with reduction='sum'. "
            "A term that is meant to couple rows goes in a Loss or in add_loss."
        )
    return ["a loss is not a mean over rows, and sees only its part of a batch"]


def _terms(model: Any, batch: Any, *, parts: int) -> _Terms:
    """The loss of `parts` equal copies of `batch`, as a step would add it up."""
    part = loss.Part(tf.constant(1), tf.constant(1 / parts, tf.float64), lambda each: each * parts)
    _, value = loss.forward(model, part, batch, training=False)
    return _Terms(
        float(tf.reduce_mean(value)),
        sum(float(tf.reduce_sum(each)) for each in model.losses),
        sum(float(tf.reduce_mean(each)) for each in part.reduced),
        part.couples_rows,
    )
