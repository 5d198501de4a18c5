"""What a model declares of its inputs and outputs."""

from collections.abc import Sequence

import keras

from raydist.engine.types import KerasModel, Nest


def declared_inputs(model: KerasModel) -> Nest:
    """The model's `keras.Input`s in their structure, or `None` if it has none."""
    if isinstance(model, keras.Sequential):
        inputs = getattr(model, "inputs", None)
        return inputs[0] if inputs and len(inputs) == 1 else inputs
    return model.input if isinstance(model, keras.Function) else None


def name_at(path: Sequence[str | int], otherwise: str) -> str:
    return path[-1] if path and isinstance(path[-1], str) else otherwise


def output_names(model: KerasModel) -> Nest:
    """The names of the model's outputs in their structure, or `None` if only a call can tell."""
    if not isinstance(model, keras.Function):
        return None
    paths = [path for path, _ in keras.tree.flatten_with_path(model.output)]
    return keras.tree.pack_sequence_as(model.output, list(map(name_at, paths, model.output_names)))
