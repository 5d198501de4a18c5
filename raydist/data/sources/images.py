"""A folder of images: `image` holds a file's bytes, `path` its path and `label` its subfolder."""

import functools
from collections.abc import Sequence

import pyarrow as pa

from raydist.data import names, roles, types
from raydist.data.decode import Origin
from raydist.data.options import InputOptions
from raydist.data.source import PIECE_BYTES, Piece, Source, Tables, bundled
from raydist.data.sources.files import File

_TYPES = {"image": pa.large_binary(), "path": pa.string(), "label": pa.string()}
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"GIF8", b"BM", b"RIFF", b"II*\0", b"MM\0*")


def open_images(input: InputOptions, files: Sequence[File]) -> Source:
    where = files[0].folder or files[0].path
    available = [name for name in _TYPES if name != "label" or any(file.below for file in files)]
    wanted = names.match(roles.columns_to_read(input, available, where), available, where)
    if not (input.features or input.columns or input.transform):
        # A path is a feature only if it is asked for.
        wanted = {
            name: own for name, own in wanted.items() if own != "path" or name in roles.named(input)
        }
    kinds = types.unify(
        [(where, {name: _TYPES[own] for name, own in wanted.items()})], input.defaults or {}
    )
    pieces = [
        Piece([(Origin(file.path), 1) for file in some], functools.partial(_read, some))
        for some in bundled(files, lambda file: file.size, PIECE_BYTES)
    ]
    return Source(pieces, kinds, where, [1] * len(files))


def _read(files: Sequence[File], wanted: Sequence[str], limit: int | None) -> Tables:
    files = files[:limit]
    makers = {
        "image": _contents,
        "path": lambda file: file.path,
        "label": lambda file: next(iter(file.below), None),
    }
    found = names.match(wanted, list(makers), "")
    table = pa.table(
        {name: pa.array(map(makers[own], files), _TYPES[own]) for name, own in found.items()}
    )
    if any(column.null_count for column in table.columns):
        return [(Origin(file.path), table.slice(at, 1)) for at, file in enumerate(files)]
    return [(Origin(files[0].path), table)]


def _contents(file: File) -> bytes:
    with file.reading("an image"):
        with file.filesystem.open_input_stream(file.path, compression=None) as stream:
            data = bytes(stream.read())
        if not data.startswith(_MAGIC):
            raise OSError("it does not begin as a JPEG, PNG, GIF, BMP, WebP or TIFF file does")
        is_jpeg, is_png = data.startswith(_MAGIC[0]), data.startswith(_MAGIC[1])
        if (is_jpeg and data.rfind(b"\xff\xd9") < data.find(b"\xff\xda")) or (
            is_png and b"IEND" not in data
        ):
            raise OSError("it is cut short")
    return data
