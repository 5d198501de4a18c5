"""Tells what format files have, by their names or else by their first bytes."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raydist import checks
from raydist.data.sources import text
from raydist.data.sources.files import File
from raydist.errors import InputError
from raydist.log import logger

PARQUET, CSV, JSON_LINES, TFRECORD, IMAGES = "Parquet", "CSV", "JSON Lines", "TFRecord", "images"

_EXTENSIONS = {
    **dict.fromkeys(["parquet", "parq", "pq"], PARQUET),
    **dict.fromkeys(["csv", "tsv", "tab"], CSV),
    **dict.fromkeys(["jsonl", "ndjson", "json"], JSON_LINES),
    **dict.fromkeys(["tfrecord", "tfrecords", "tfrec"], TFRECORD),
    **dict.fromkeys(["jpg", "jpeg", "png", "gif", "bmp", "webp", "tif", "tiff"], IMAGES),
}
_SUFFIXES = re.compile(r"(-\d+-of-\d+)?(\.(gz|gzip|bz2|zst))?$")
_DOCUMENT = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation)(\.(txt|rst))?|.*\.(md|pdf|html)"
)


def without_documents(files: Sequence[File]) -> list[File]:
    kept = [file for file in files if not (file.folder and _DOCUMENT.fullmatch(_name(file)))]
    if not kept:
        raise InputError(f"The folder {files[0].folder} holds no data files.")
    return kept


def classify(files: Sequence[File]) -> tuple[str, list[File]]:
    """The files' one format, and those of them that hold data."""
    kept = without_documents(files)
    kinds = [
        _EXTENSIONS.get(_SUFFIXES.sub("", _name(file), count=1).rpartition(".")[2]) for file in kept
    ]
    if kinds.count(IMAGES) > len(kinds) / 2:
        others = [file.path for file, kind in zip(kept, kinds, strict=True) if kind != IMAGES]
        if others:
            logger.warning(
                "these files are not images, and are left out: %s", checks.listed(others, 3)
            )
        return IMAGES, [file for file, kind in zip(kept, kinds, strict=True) if kind == IMAGES]
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(lambda file, kind: kind or _sniff(file), kept, kinds))
    for file, kind in zip(kept, found, strict=True):
        if kind != found[0]:
            raise InputError(
                f"{kept[0].path} is {found[0]}, but {file.path} is {kind}. Choose the files of one "
                "format with a glob, such as folder/*.parquet."
            )
    return found[0], kept


def _name(file: File) -> str:
    return file.path.rpartition("/")[2].lower()


def _sniff(file: File) -> str:
    with file.reading("data"):
        head = file.head(4096)
    if head.startswith(b"PAR1"):
        return PARQUET
    # A record starts with its length in 8 bytes.
    if head[4:8] == bytes(4) and not head.startswith((b"\xff\xfe", b"\0\0\xfe\xff", b"PK")):
        return TFRECORD
    start = head.decode(text.encoding_of(head) or "latin-1", "replace").lstrip("\ufeff \t\r\n")
    if re.search(r"[\x00-\x08]", start):
        raise InputError(
            f"{file.path} is not Parquet, CSV, JSON Lines, TFRecord or an image. Convert it, or "
            "choose the other files with a glob."
        )
    return JSON_LINES if start.startswith("{") else CSV
