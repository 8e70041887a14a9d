"""A folder of Parquet files, as a list of row groups that any process can read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from horovod._errors import ArgumentError
from horovod.spark._tables.columns import Column, column_of, is_vector, require_exact, to_array
from horovod.spark._tables.files import data_files

_READ_BYTES = 2**20  # A read takes about this much, however large the row group is.
_MOST_ROWS_IN_A_READ = 2**13
_MOST_BYTES_TO_CHECK_HERE = 2**28
# A file's footer describes all of its row groups. It is kept if it has more, and otherwise parsed again for each.
_MOST_GROUPS_TO_PARSE_AGAIN = 8


class RowGroup(NamedTuple):
    path: str
    number: int  # within its file
    rows: int
    nbytes: int  # uncompressed


@dataclasses.dataclass
class Table:
    url: str
    fs: Any
    row_groups: list[RowGroup]
    names: list[str]  # of the columns in use
    transform: Callable[[Any], Any] | None  # is applied to each pandas DataFrame that is read
    columns: dict[str, Column] = dataclasses.field(default_factory=dict)
    _footers: dict[str, pq.FileMetaData] = dataclasses.field(default_factory=dict, init=False)  # by path

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_footers": {}}

    @property
    def rows(self) -> int:
        return sum(group.rows for group in self.row_groups)

    def read(self, group: RowGroup, start: int, stop: int) -> Iterator[dict[str, np.ndarray]]:
        """Yield those rows of a row group, a few at a time."""
        for arrays in self._read_arrow(group, start, stop):
            yield {name: to_array(values, name, self.columns[name].shape) for name, values in arrays.items()}

    def _read_arrow(self, group: RowGroup, start: int, stop: int) -> Iterator[dict[str, pa.Array]]:
        # A sparse vector, or a value that repeats, is far larger in memory than in the file.
        row_bytes = max(
            group.nbytes / group.rows, sum(8 * np.prod(column.shape) for column in self.columns.values()), 1
        )
        rows, done = min(_MOST_ROWS_IN_A_READ, max(1, int(_READ_BYTES / row_bytes))) if self.columns else 1, 0
        for records in self._records(group, rows):
            if len(wanted := records[max(0, start - done) : stop - done]):
                yield self._transformed(wanted) if self.transform else {name: wanted[name] for name in self.names}
            if (done := done + len(records)) >= stop:
                return

    def _records(self, group: RowGroup, rows: int) -> Iterator[pa.RecordBatch]:
        try:
            with self.fs.open(group.path) as file:
                parquet = pq.ParquetFile(
                    file,
                    metadata=self._footers.get(group.path),
                    buffer_size=_READ_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                if parquet.num_row_groups > _MOST_GROUPS_TO_PARSE_AGAIN:
                    self._footers.setdefault(group.path, parquet.metadata)
                yield from parquet.iter_batches(rows, [group.number], self.names, use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise ArgumentError(
                f"Row group {group.number} of {group.path} cannot be read ({error}). If the file is damaged, write it "
                "again."
            ) from error

    def _transformed(self, records: pa.RecordBatch) -> dict[str, pa.Array]:
        import pandas

        assert self.transform is not None
        cells = {
            name: list(to_array(values, name)) if is_vector((values := records[name]).type) else values.to_pandas()
            for name in self.names
        }
        frame = self.transform(pandas.DataFrame(cells))
        if len(frame) != len(records) or not set(self.names) <= set(frame.columns):
            raise ArgumentError(
                f"transformation_fn must return as many rows as it gets, with the columns {self.names}."
            )
        # pandas has turned each null among numbers into NaN, so one that was not filled in is a null again.
        return {
            name: pa.array([np.asarray(cell).tolist() for cell in frame[name]], from_pandas=_has_nulls(records[name]))
            for name in self.names
        }

    def check(self, spark_context: Any, dtypes: Mapping[str, str] | None = None) -> None:
        """Raise if any row is unusable, so that training does not stop at it later. Spark reads a large table.

        `dtypes` names the type in which the model takes each column.
        """
        find_problem = functools.partial(_find_problem, dataclasses.replace(self, row_groups=[]), dtypes or {})
        problems: Iterable[str] = map(find_problem, self.row_groups)
        if spark_context and sum(group.nbytes for group in self.row_groups) > _MOST_BYTES_TO_CHECK_HERE:
            problems = spark_context.parallelize(self.row_groups).map(find_problem).collect()
        if problem := next(filter(None, problems), None):
            raise ArgumentError(problem)


def _has_nulls(values: pa.Array) -> bool:
    return bool(values.null_count) or (isinstance(values, pa.ListArray) and _has_nulls(values.flatten()))


def _find_problem(table: Table, dtypes: Mapping[str, str], group: RowGroup) -> str:
    try:
        for arrays in table.read(group, 0, group.rows):
            for name, array in arrays.items():
                require_exact(array, name, dtypes.get(name))
    except ArgumentError as error:
        return str(error)
    return ""


def open_table(store: Any, url: str, names: Sequence[str], transform: Callable[[Any], Any] | None) -> Table:
    """List the row groups under a URL, and take each column's shape from the first row. There may be no rows."""
    table = Table(url, store.fs, [], list(dict.fromkeys(names)), transform)
    for path in data_files(store, url):
        table.row_groups += _row_groups_of(table.fs, path, table.names)
    if table.row_groups:
        (first,) = table._read_arrow(table.row_groups[0], 0, 1)
        table.columns = {name: column_of(values, name) for name, values in first.items()}
    return table


def _row_groups_of(fs: Any, path: str, names: Sequence[str]) -> list[RowGroup]:
    try:
        with fs.open(path) as file:
            parquet = pq.ParquetFile(file)
    except pa.ArrowInvalid as error:
        raise ArgumentError(f"{path} is not a Parquet file ({error}). Remove it from the data's folder.") from None
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read ({error}). If the file is damaged, write it again.") from error
    if missing := [name for name in names if name not in parquet.schema_arrow.names]:
        raise ArgumentError(f"{path} has no column {missing[0]!r}. Its columns are {parquet.schema_arrow.names}.")
    groups = enumerate(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    return [RowGroup(path, number, group.num_rows, group.total_byte_size) for number, group in groups if group.num_rows]
