"""An `Input` as plain options, which is all that the code that reads it needs."""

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
class InputOptions:
    """The fields of an `Input`, which documents them. Making one checks them."""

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
