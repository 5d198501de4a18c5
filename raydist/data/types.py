"""Decides which Arrow types a model can take, and widens types that differ between files."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from raydist.data.options import InputOptions
from raydist.errors import InputError
from raydist.util import checks

# Values of any type, as JSON text. A transform gets them as Python objects.
ANY_JSON = pa.opaque(pa.large_string(), "json", "raydist")
# NumPy has at most 64 axes, of which the rows and the batches take some.
_MAX_AXES = 60
_RAY_TENSOR = b"ray.data.arrow"


@dataclass(frozen=True)
class Kind:
    """Holds a column's innermost type, and whether its rows are lists whose length may vary."""

    leaf: pa.DataType
    is_list: bool = False

    @property
    def is_text(self) -> bool:
        return self.leaf in (pa.large_string(), pa.large_binary())

    @property
    def fits_tensor(self) -> bool:
        tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
        return self.is_text or any(test(self.leaf) for test in tests)


def is_open_list(kind: pa.DataType) -> bool:
    """Returns whether the type is a list whose length may vary."""
    views = pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind)
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or views)


def is_any_list(kind: pa.DataType) -> bool:
    return is_open_list(kind) or isinstance(kind, pa.FixedSizeListType)


def is_varying_tensor(kind: pa.DataType) -> bool:
    """Returns whether the type is Ray's or Arrow's for tensors of several shapes.

    Such a type stores `data` and `shape` for each row.
    """
    return (
        isinstance(kind, pa.BaseExtensionType)
        and pa.types.is_struct(kind.storage_type)
        and {field.name for field in kind.storage_type} == {"data", "shape"}
    )


def tensor_shape(kind: pa.DataType) -> tuple[int, ...] | None:
    """Returns the shape of Ray's or Arrow's type for tensors of one shape, and else `None`.

    Such a type stores each row flat.
    """
    shape = getattr(kind, "shape", None) if isinstance(kind, pa.BaseExtensionType) else None
    return None if shape is None or None in shape else tuple(shape)


def register_ray_tensors(schema: pa.Schema) -> bool:
    """Registers Ray's tensor types with Arrow if `schema` needs them. Returns whether it did."""
    metadata = (field.metadata or {} for field in schema)
    if not any(tags.get(b"ARROW:extension:name", b"").startswith(_RAY_TENSOR) for tags in metadata):
        return False
    import ray.data  # noqa: F401

    return True


def plain(array: pa.Array) -> pa.Array:
    """Returns the array without its extension type or its dictionary encoding."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def suggestion(name: str, expression: str) -> str:
    """Returns a sentence that suggests a transform, in which `expression` fixes `column`."""
    before, _, after = expression.rpartition("column")
    value = f"{before}batch[{name!r}]{after}"
    return f" A transform can mend it: transform=lambda batch, rng: {{**batch, {name!r}: {value}}}"


def kind_of(kind: pa.DataType) -> Kind:
    """Returns the `Kind` of an Arrow type. Text becomes the large types, and decimals floats."""
    if kind == ANY_JSON:
        return Kind(kind)
    is_list = is_open_list(kind) or is_varying_tensor(kind)
    while True:
        if is_varying_tensor(kind):
            kind = kind.storage_type.field("data").type
        elif isinstance(kind, pa.BaseExtensionType):
            kind = kind.storage_type
        elif is_any_list(kind) or pa.types.is_dictionary(kind):
            kind = kind.value_type
        else:
            break
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return Kind(pa.large_string(), is_list)
    is_binary = kind in (pa.binary(), pa.large_binary(), pa.binary_view())
    if is_binary or pa.types.is_fixed_size_binary(kind):
        return Kind(pa.large_binary(), is_list)
    if pa.types.is_decimal(kind):
        return Kind(pa.float64(), is_list)
    return Kind(kind, is_list)


def _refusal(where: str, name: str, kind: pa.DataType, *, suggests: bool) -> InputError:
    expression = "[str(row) for row in column]"
    if pa.types.is_timestamp(kind):
        expression = "column.astype('datetime64[h]').astype('int64') % 24"
    elif pa.types.is_date(kind) or pa.types.is_duration(kind):
        expression = "column.astype('int64')"
    elif pa.types.is_struct(kind) and kind.num_fields and kind_of(kind[0].type).fits_tensor:
        expression = f"[row[{kind[0].name!r}] for row in column]"
    elif pa.types.is_map(kind) or is_any_list(kind):
        expression = "[len(row) for row in column]"
    advice = suggestion(name, expression) if suggests else ""
    return InputError(
        f"{where}, column {name!r}: a model can't take the type {kind}. Convert it to numbers, or "
        f"leave it out by listing the others in features=[...].{advice}"
    )


def unify(
    schemas: Iterable[tuple[str, Mapping[str, pa.DataType]]], input: InputOptions | None
) -> dict[str, Kind]:
    """Returns one kind for each column, widened from its types in each file or block.

    An `input` with a transform may have any types. With no `input`, they are a transform's output.
    """
    defaults = (input and input.defaults) or {}
    kinds: dict[str, Kind] = {}
    first_places: dict[str, dict[pa.DataType, str]] = {}
    for where, schema in schemas:
        for name, kind in schema.items():
            first_places.setdefault(name, {}).setdefault(kind, where)
    for name, places in first_places.items():
        kinds[name] = Kind(pa.null())
        since = ""
        for kind, where in places.items():
            found = kind_of(kind)
            if not (found.fits_tensor or (input and input.transform)):
                raise _refusal(where, name, kind, suggests=input is not None)
            widened = _widen(kinds[name], found)
            if widened is None:
                problem = f"it is {kind} here, but {since}. Give it one type."
                raise InputError(f"{where}, column {name!r}: {problem}")
            if widened != kinds[name]:
                kinds[name] = widened
                since = f"{kind} in {where}"
        if not (input and input.transform) and not can_unify(places):
            raise InputError(
                f"{where}, column {name!r}: it must hold either single values or lists that are "
                f"nested at most {_MAX_AXES} deep, but has {checks.listed(map(str, places)):.200}. "
                "Give it one type."
            )
        if name in defaults:
            kinds[name] = _with_default(kinds[name], name, defaults[name])
    return kinds


def can_unify(kinds: Collection[pa.DataType]) -> bool:
    """Returns whether one NumPy array can hold values of all these types, once widened."""
    widest: Kind | None = Kind(pa.null())
    for kind in kinds:
        widest = widest and _widen(widest, kind_of(kind))
    axes = {_axes(kind) for kind in kinds if kind != pa.null()}
    return widest is not None and (axes <= {0} or 0 < min(axes) <= max(axes) <= _MAX_AXES)


def _axes(kind: pa.DataType) -> int:
    """Counts the lists around a row's values."""
    if isinstance(kind, pa.BaseExtensionType):
        return 1 if is_varying_tensor(kind) else _axes(kind.storage_type)
    return 1 + _axes(kind.value_type) if is_any_list(kind) else 0


def _widen(one: Kind, other: Kind) -> Kind | None:
    try:
        schemas = [pa.schema({"": kind.leaf}) for kind in (one, other)]
        leaf = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None
    return Kind(leaf, one.is_list or other.is_list)


def _with_default(kind: Kind, name: str, default: object) -> Kind:
    """Returns `kind`, widened only if it can't hold the default."""
    try:
        value = pa.array([default], None if kind.fits_tensor else kind.leaf, from_pandas=True)
        given = kind_of(value.type) if not value.null_count else None
    except (pa.ArrowException, TypeError):
        given = None
    if given and kind.fits_tensor and not given.fits_tensor:
        given = None
    if given and kind.leaf != pa.null() and given.is_text == kind.is_text:
        with contextlib.suppress(pa.ArrowException):
            while is_open_list(value.type):
                value = value.flatten()
            value.cast(kind.leaf)
            return kind
    if given and (widened := _widen(kind, given)):
        return widened
    raise InputError(f"defaults has {default!r} for the column {name!r}, which holds {kind.leaf}.")
