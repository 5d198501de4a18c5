"""Writes small files, and reads them in this process with no model."""

import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raydist
from raydist.data import columns as cols
from raydist.data import local
from raydist.data.schema import SchemaError


def read(source, **options):
    """All rows as lists, by column."""
    dataset = local.open_dataset(raydist.Input(source, **options))
    try:
        shards = list(local.shards(dataset, dataset.schema_for({})))
    except SchemaError as error:
        raise dataset.explain(error) from None
    columns = cols.concat([shard.columns for shard in shards])
    return {
        name: [
            cols.take(column, slice(row, row + 1))[0].tolist()
            if cols.flat(column).ndim > 1 or isinstance(column, cols.Ragged)
            else column[row]
            for row in range(len(column))
        ]
        for name, column in columns.items()
    }


def saved(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def csv_of(**columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def png(value):
    """One grey pixel."""
    header = struct.pack(">IIB4x", 1, 1, 8)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(bytes([0, value])), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def pixels_as_ids(batch, rng):
    """A transform that decodes `png`. Tasks import it from here without loading TensorFlow."""
    streams = (image.partition(b"IDAT")[2] for image in batch["image"])
    ids = [zlib.decompressobj().decompress(stream)[1] for stream in streams]
    return {"id": np.array(ids, "uint8"), "label": batch["label"]}


def records(tmp_path, rows, compression=""):
    import tensorflow as tf

    def feature(value):
        values = value if isinstance(value, list) else [value]
        if isinstance(values[0], str):
            return {"bytes_list": {"value": [each.encode() for each in values]}}
        return {"float_list" if isinstance(values[0], float) else "int64_list": {"value": values}}

    path = tmp_path / ".records"
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            features = {name: feature(value) for name, value in row.items() if value is not None}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return path.read_bytes()
