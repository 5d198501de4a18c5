"""Writes small files, and reads them in this process with no model."""

import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import raydist
from raydist.data import columns as cols
from raydist.data import local
from raydist.data.schema import SchemaError


def read(source, **options):
    """All rows as lists, by column."""
    feed = local.open_feed(raydist.Input(source, **options))
    try:
        shards = list(local.shards(feed, feed.layout_for({})))
    except SchemaError as misfit:
        raise feed.explain(misfit) from None
    columns = cols.concat([shard.columns for shard in shards])
    return {
        name: [
            cols.take(each, slice(row, row + 1))[0].tolist()
            if cols.flat(each).ndim > 1 or isinstance(each, cols.Ragged)
            else each[row]
            for row in range(len(each))
        ]
        for name, each in columns.items()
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


def records(tmp_path, rows, compression=""):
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
