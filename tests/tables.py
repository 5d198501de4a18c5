"""One table, as columns and as Parquet files."""

import models
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CASE = models.CASES["adam"]
COLUMNS = {name: CASE.columns()[name] for name in ("x", "value")}


def arrow(columns):
    return pa.table({name: list(values) for name, values in columns.items()})


def parquet(folder, table, files=3, **options):
    folder.mkdir()
    for index, rows in enumerate(np.array_split(np.arange(len(table)), files)):
        pq.write_table(table.take(rows), folder / f"part-{index}.parquet", **options)
    (folder / "_SUCCESS").touch()
    return folder
