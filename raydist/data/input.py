"""`Input`: where rows come from, and the part that each column plays."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raydist import checks
from raydist.data import roles
from raydist.errors import ConfigError

Names = str | Sequence[str]
ClassWeight = Mapping[Any, float]

_SHARDS = ("auto", "data", "file", "off")


@dataclasses.dataclass(frozen=True, eq=False)
class Input:
    """Rows for training or evaluation. It can be used again, and starts over each time.

    Attributes:
        source: A path, glob or URI, or a list of them, of Parquet, CSV, JSON Lines or TFRecord
            files or of a folder of images; a `Csv`; a `ray.data.Dataset`; an Arrow table, a DataFrame
            or a dict of arrays; or an `input_fn` that returns a batched `tf.data.Dataset`.
        batch_size: The rows of one step, over all workers.
        label: A column, a list of columns to put side by side, or a dict of those by output name.
        features: The columns that the model gets. By default, all but the labels and weights.
        weight: The column of sample weights, or a dict of columns by output name.
        class_weight: A weight for each class, or a dict of those by output name.
        classes: The labels in the order of their indices, or a dict of those by output name.
            For a text label the default is its values, sorted.
        shuffle: Give the rows a new, seeded order in each epoch.
        shard: "data" gives each worker a slice of every batch, "file" gives it its own files and
            "off" gives it all rows. "auto" is "data", or for an `input_fn` TensorFlow's rule.
        drop_remainder: Leave out the last batch of each epoch if it is short.
        transform: `transform(batch, rng)` maps each global batch, a dict of arrays, to another with
            as many rows. It runs anew in each epoch.
        columns: The columns to read. By default, those in use, or all for a `transform`.
        defaults: By column, the value that stands in for a null or a NaN.
        pad: What short lists are padded with, or a dict of that by column. By default 0 or "".
    """

    source: Any = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    batch_size: int | None = None
    label: Names | Mapping[str, Names] | None = None
    features: Names | None = None
    weight: str | Mapping[str, str] | None = None
    class_weight: ClassWeight | Mapping[str, ClassWeight] | None = None
    classes: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None
    shuffle: bool = False
    shard: str = "auto"
    drop_remainder: bool = False
    transform: Callable[[dict[str, Any], Any], Mapping[str, Any]] | None = None
    columns: Names | None = None
    defaults: Mapping[str, Any] | None = None
    pad: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", checks.optional_whole("batch_size", self.batch_size))
        checks.flag("shuffle", self.shuffle)
        checks.flag("drop_remainder", self.drop_remainder)
        checks.one_of("shard", self.shard, _SHARDS)
        if callable(self.source):
            self._check_input_fn()
        if self.transform is not None and not callable(self.transform):
            raise ConfigError(f"transform must be a function; got {self.transform!r:.80}.")
        if self.defaults is not None:
            checks.instance("defaults", self.defaults, Mapping, "dict of values by column")
        roles.check(self)

    def _check_input_fn(self) -> None:
        for field in dataclasses.fields(self):
            if (
                field.name not in ("source", "shard")
                and getattr(self, field.name) is not field.default
            ):
                raise ConfigError(
                    f"{field.name} can't be used with an input_fn, which batches, shuffles and "
                    "labels its own rows. Do that in its tf.data pipeline."
                )

    def class_names(self) -> list[Any] | dict[str, list[Any]]:
        """The labels in the order of their indices. With a dict of labels, a dict of such lists."""
        from raydist.data import local

        return local.class_names(self)

    def to_tf(self) -> Any:
        """One pass over the features in this process, as a `tf.data.Dataset` for Keras's `adapt`.

        It yields one tensor if the features are one column or go side by side, and else a dict.
        """
        from raydist.data import local
        from raydist.engine import adapt

        if callable(self.source):
            return adapt.pipeline_features(self.source)
        return adapt.column_features(local.open_feed(self), local.shards)
