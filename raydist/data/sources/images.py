"""Opens a folder of images as a source.

The columns are `image` (a file's bytes), `path`, and `label` (its subfolder).
"""

import functools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from raydist.data import names, options, roles, types
from raydist.data.decode import Origin
from raydist.data.source import PIECE_BYTES, FilePart, Source, Tables, bundled
from raydist.data.sources.files import File
from raydist.data.sources.reader import ReadRequest
from raydist.errors import InputError
from raydist.util import checks
from raydist.util.log import logger

EXTENSIONS = ("jpg", "jpeg", "png", "gif", "bmp", "webp", "tif", "tiff")
_TYPES = {"image": pa.large_binary(), "path": pa.string(), "label": pa.string()}
_JPEG = b"\xff\xd8\xff"
_PNG = b"\x89PNG\r\n\x1a\n"
_MAGIC = (_JPEG, _PNG, b"GIF8", b"BM", b"RIFF", b"II*\0", b"MM\0*")
# Recognizes an image with any extension. It is stricter than `_MAGIC`: text may begin with "BM".
_IMAGE = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|RIFF.{4}WEBP|II\*\0|MM\0\*")
_UNSUPPORTED_IMAGE = re.compile(rb"(?s).{4}ftyp(hei[cx]|mif1|avif)|\0\0\0\x0c(jP  |JXL )")


def open_images(request: ReadRequest) -> Source:
    input = request.input
    files = _images(request)
    where = files[0].folder or files[0].path
    available = [name for name in _TYPES if name != "label" or any(file.below for file in files)]
    wanted = names.match(roles.columns_to_read(input, available, where), available, where)
    # A path is a feature only if it is asked for.
    is_chosen = input.features or input.columns or input.transform
    schema = {
        name: _TYPES[stored]
        for name, stored in wanted.items()
        if is_chosen or stored != "path" or name in options.named(input)
    }
    pieces = [
        FilePart([(Origin(file.path), 1) for file in group], functools.partial(_read, group))
        for group in bundled(files, lambda file: file.size, PIECE_BYTES)
    ]
    kinds = types.unify([(where, schema)], input)
    places = [name for name in schema if wanted[name] == "path"]
    return Source(pieces, kinds, where, [1] * len(files), places=places)


def _images(request: ReadRequest) -> list[File]:
    """Returns the files that are images, by their extensions or else by their first bytes."""
    others = {
        file.path: file
        for file in request.files
        if file.path.rpartition(".")[2].lower() not in EXTENSIONS
    }
    if not request.known.reads_verbatim:
        with ThreadPoolExecutor(16) as pool:
            are_images = pool.map(_is_image, others.values())
            for path, is_image in zip(list(others), are_images, strict=True):
                if is_image:
                    del others[path]
    if others:
        logger.warning("these files are not images, and are left out: %s", checks.listed(others))
    return [file for file in request.files if file.path not in others]


def _is_image(file: File) -> bool:
    with file.reading("an image"), file.filesystem.open_input_stream(file.path, None) as stream:
        head = bytes(stream.read(16))
    if _UNSUPPORTED_IMAGE.match(head):
        raise InputError(
            f"{file.path} is a HEIC, AVIF, JPEG 2000 or JPEG XL image, which can't be read. Convert "
            "it to JPEG or PNG, or choose the other files with a glob."
        )
    return bool(_IMAGE.match(head))


def _read(files: Sequence[File], wanted: Sequence[str], limit: int | None) -> Tables:
    files = files[:limit]
    makers = {
        "image": _contents,
        "path": lambda file: file.path,
        "label": lambda file: next(iter(file.below), None),
    }
    found = names.match(wanted, list(makers), "").items()
    table = pa.table({name: pa.array(map(makers[key], files), _TYPES[key]) for name, key in found})
    # With a table for each file, the error about a missing label names the right file.
    if any(column.null_count for column in table.columns):
        return [(Origin(file.path), table.slice(at, 1)) for at, file in enumerate(files)]
    return [(Origin(files[0].path), table)]


def _contents(file: File) -> bytes:
    """Returns an image's bytes. Raises if it is no image, or is a truncated JPEG or PNG."""
    with file.reading("an image"):
        with file.filesystem.open_input_stream(file.path, compression=None) as stream:
            data = bytes(stream.read())
        if not data.startswith(_MAGIC):
            raise OSError("it does not begin as a JPEG, PNG, GIF, BMP, WebP or TIFF file does")
        is_short_jpeg = data.startswith(_JPEG) and data.rfind(b"\xff\xd9") < data.find(b"\xff\xda")
        if is_short_jpeg or (data.startswith(_PNG) and b"IEND" not in data):
            raise OSError("it is cut short")
    return data
