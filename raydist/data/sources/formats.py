"""Lists the file formats, and recognizes a file's by its name, or else by its first bytes."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raydist.data.source import Source
from raydist.data.sources import arrow, images, text
from raydist.data.sources.csv.reader import CsvReader
from raydist.data.sources.files import File, log_skipped
from raydist.data.sources.json_lines import JsonLinesReader
from raydist.data.sources.parquet import open_parquet
from raydist.data.sources.reader import Reader, ReadRequest
from raydist.data.sources.tfrecord import TfRecordReader
from raydist.errors import InputError


@dataclasses.dataclass(frozen=True)
class Format:
    """Describes a file format.

    Attributes:
        extensions: The format's extensions, in lower case and separated by spaces.
        reader: A `Reader` class or, for a format with random access, a function that opens the
            files as a source.
        magic: A regular expression for the first bytes of a file with no known extension.
    """

    name: str
    extensions: str
    reader: type[Reader[Any]] | Callable[[ReadRequest], Source]
    magic: bytes | None = None


# A record starts with its length in 8 bytes. UTF-32 text and ZIP files may have zeros there too.
_RECORD_LENGTH = rb"(?s)(?!\xff\xfe|\0\0\xfe\xff|PK).{4}\0{4}"

FORMATS = [
    Format("Parquet", "parquet parq pq", open_parquet, magic=b"PAR1"),
    CSV := Format("CSV", "csv tsv tab", CsvReader),
    JSON_LINES := Format("JSON Lines", "jsonl ndjson json", JsonLinesReader),
    Format("Arrow", "arrow arrows feather ipc", arrow.ArrowReader, magic=arrow.MAGIC),
    Format("TFRecord", "tfrecord tfrecords tfrec", TfRecordReader, magic=_RECORD_LENGTH),
    IMAGES := Format("images", " ".join(images.EXTENSIONS), images.open_images),
]

_SUFFIXES = re.compile(r"(-\d+-of-\d+)?(\.(gz|gzip|bz2|zst|zlib|zz))?$")
_DOCUMENT = r"(readme|licen[cs]e|notice|changelog|citation)(\.(txt|rst))?|.*\.(md|pdf|html)"


def classify(files: Sequence[File], stated: Format | None) -> tuple[Format, list[File]]:
    """Returns the files' format, and the files without documents such as a README.

    All files must have one format, unless it is `stated` or most of them are images.
    """
    kept = [file for file in files if not (file.folder and re.fullmatch(_DOCUMENT, _name(file)))]
    log_skipped({file.path for file in files} - {file.path for file in kept}, "documents")
    if not kept:
        raise InputError(f"The folder {files[0].folder} holds no data files.")
    if stated:
        return stated, kept
    by_extension = {name: format for format in FORMATS for name in format.extensions.split()}
    stems = (_SUFFIXES.sub("", _name(file), count=1) for file in kept)
    named = [by_extension.get(stem.rpartition(".")[2]) for stem in stems]
    if sum(format is IMAGES for format in named) > len(kept) / 2:
        return IMAGES, kept
    with ThreadPoolExecutor(16) as pool:
        formats = list(pool.map(lambda file, format: format or _sniff(file), kept, named))
    for file, format in zip(kept, formats, strict=True):
        if format is not formats[0]:
            raise InputError(
                f"{kept[0].path} is {formats[0].name}, but {file.path} is {format.name}. Choose the "
                "files of one format with a glob, such as folder/*.parquet."
            )
    return formats[0], kept


def _name(file: File) -> str:
    return file.path.rpartition("/")[2].lower()


def _sniff(file: File) -> Format:
    """Returns a file's format from its first bytes. Text that is not JSON counts as CSV."""
    with file.reading("data"), file.open() as stream:
        head = bytes(stream.read(4096))
    for format in FORMATS:
        if format.magic and re.match(format.magic, head):
            return format
    start = head.decode(text.encoding_of(head) or "latin-1", "replace").lstrip("\ufeff \t\r\n")
    if re.search(r"[\x00-\x08]", start):
        known = ", ".join(format.name for format in FORMATS if format is not IMAGES)
        raise InputError(
            f"{file.path} is not {known} or an image. Convert it, or choose the other files with a "
            "glob."
        )
    return JSON_LINES if re.match(r"\{|\[\s*\{", start) else CSV
