"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence) as Parquet."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def load(folder, split="train"):
    """The images as rows of 784 bytes, and the labels, from the original IDX files."""

    def read(name, header):
        path = Path(folder) / f"{split}-{name}-ubyte.gz"
        if not path.exists():
            raise SystemExit(
                f"{path} is missing. Install Debian's dataset-fashion-mnist, or pass --data with "
                "a folder that holds Fashion-MNIST's .gz files."
            )
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8).astype(np.int64)


def write_parquet(images, labels, folder, files=4):
    folder.mkdir(parents=True)
    table = pa.table(
        {
            "image": pa.FixedSizeListArray.from_arrays(images.ravel(), images.shape[1]),
            "label": labels,
        }
    )
    rows = -(-len(table) // files)
    for index in range(files):
        pq.write_table(table.slice(index * rows, rows), folder / f"part-{index:05d}.parquet")
    return folder


def as_arrays(table):
    images = table["image"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    return images, table["label"].to_numpy()
