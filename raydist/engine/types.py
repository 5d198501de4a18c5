"""Defines aliases for signatures, since TensorFlow and Keras have no types that mypy can read."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from raydist.messages import Array as Array

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
Dataset: TypeAlias = tf.data.Dataset
TfFunction: TypeAlias = tf.types.experimental.PolymorphicFunction
Graph: TypeAlias = tf.Graph
KerasModel: TypeAlias = keras.Model
Layer: TypeAlias = keras.Layer
Metric: TypeAlias = keras.Metric
Optimizer: TypeAlias = keras.Optimizer
Strategy: TypeAlias = tf.distribute.Strategy
Tensor: TypeAlias = tf.Tensor
Variable: TypeAlias = keras.Variable | tf.Variable
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None
Function: TypeAlias = Callable[..., Any]
Json: TypeAlias = Any
Nest: TypeAlias = Any
"""A tensor, an array or a spec, or dicts, lists and tuples of them."""
KerasBatch: TypeAlias = tuple[Nest, Nest, Nest]
"""Inputs, labels and sample weights, as Keras's own step takes them."""
