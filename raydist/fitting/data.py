"""Turns each kind of data that `fit` takes into an `Input`, and previews its first batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

from raydist.checkpoint.record import Record
from raydist.data import local
from raydist.data.options import InputOptions, is_input_fn
from raydist.data.schema import SchemaError
from raydist.driver.inputs.dataset_cache import known_by
from raydist.driver.inputs.keras_iterator import KerasIterator
from raydist.errors import ConfigError
from raydist.input import Input
from raydist.messages import InputFn


def as_input(x: Any, pass_of: Callable[[int], int] | None = None, **arguments: Any) -> Input:
    """Returns `x` as an `Input`. The `arguments` are Keras's, and an `Input` takes none of them.

    `pass_of` is given only for validation data, and is described in `KerasIterator`.
    """
    if isinstance(x, Input):
        given = [name for name in arguments if name != "shuffle" and arguments[name] is not None]
        if given:
            raise ConfigError(
                f"{given[0]} can't be used with an Input, which batches and labels its own rows, "
                "and whose epoch is all of them. Leave it out."
            )
        return x
    from raydist.engine.inputs.keras_data import KerasData

    return Input(KerasIterator(KerasData(training=pass_of is None, x=x, **arguments), pass_of))


def with_shuffle(input: Input, shuffle: object) -> Input:
    """Honours a `shuffle` that the user has passed to `fit` along with an `Input`."""
    if shuffle == "batch" or (shuffle and is_input_fn(input)):
        fix = "Shuffle in its pipeline" if is_input_fn(input) else "Use shuffle=True"
        raise ConfigError(f"shuffle={shuffle!r} can't be honoured with this Input. {fix}.")
    if is_input_fn(input) or bool(shuffle) == input.shuffle:
        return input
    return dataclasses.replace(input, shuffle=bool(shuffle))


def keras_iterator(input: InputOptions | None) -> KerasIterator | None:
    """Returns the input's `KerasIterator`, or `None` if it has another kind of source."""
    return input.source if input and isinstance(input.source, KerasIterator) else None


@dataclasses.dataclass
class InputPreview:
    """Holds the facts about the training data that `fit` needs before there are workers.

    Attributes:
        steps: The number of steps in an epoch, or `None` if that is unknown.
        first_batch: Returns the batch on which the model is built.
    """

    steps: int | None
    first_batch: Callable[[], Any]


def preview(input: Input, model: Any, seed: int, record: Record) -> InputPreview:
    """Opens the input to preview it, with the columns and classes of the job's `record`."""
    from raydist.engine import live

    if iterator := keras_iterator(input):
        return InputPreview(iterator.steps, lambda: iterator.first_block().first_batch())
    if is_input_fn(input):
        source = InputFn(input.source, None, "auto", seed, False, record.global_seed)
        return InputPreview(None, lambda: live.first_batch(model, source))
    dataset = local.open_dataset(input, quiet=True, known=known_by(record, input))

    def first_batch() -> Any:
        try:
            schema = dataset.schema_for(record.classes, [each.name for each in record.features])
            return live.first_batch(model, dataset.example(schema))
        except SchemaError as error:
            raise dataset.explain(error) from None
        finally:
            dataset.cancel()

    rows = dataset.start.order.rows
    size = dataset.start.batch_size
    steps = rows // size if input.drop_remainder else -(-rows // size)
    return InputPreview(steps if rows and input.shard in ("auto", "data") else None, first_batch)
