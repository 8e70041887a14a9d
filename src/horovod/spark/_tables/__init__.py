"""Training data as Parquet: writing a DataFrame, checking the files, and streaming a rank's share of them.

It imports no training framework.
"""

from horovod._extras import require

require("pyarrow", "spark")

from horovod.spark._tables.columns import VECTOR, Column, require_exact, reshaped, to_array  # noqa: E402
from horovod.spark._tables.dataframes import quoted, require_columns, written  # noqa: E402
from horovod.spark._tables.shard import Batch, Shard  # noqa: E402
from horovod.spark._tables.table import Table, open_table  # noqa: E402
