"""Writing a DataFrame's training and validation rows to a store."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from horovod._errors import ArgumentError

_ROW_GROUP_BYTES = 2**24  # A rank that starts inside a row group must read it from its beginning.
_SPLIT = "roundel_validation"


def quoted(name: str) -> Any:
    """Return the Spark column with exactly this name, which may hold dots, spaces or quotes."""
    from pyspark.sql import functions

    return functions.col(f"`{name.replace('`', '``')}`")


def require_columns(df: Any, names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in df.columns]:
        raise ArgumentError(f"The DataFrame has no column {missing[0]!r}. Its columns are {df.columns}.")


@contextlib.contextmanager
def written(
    df: Any, store: Any, names: Sequence[str], validation: float | str | None, seed: int, partitions: int | None
) -> Iterator[tuple[str, str]]:
    """Yield the URLs of the training rows and of the validation rows, and remove both afterwards.

    With `partitions`, the rows are shuffled into that many files. One write makes both parts, because a DataFrame that
    is computed twice need not give the same rows.
    """
    from pyspark.sql import functions

    require_columns(df, [*names, *([validation] if isinstance(validation, str) else [])])
    if isinstance(validation, str):
        is_held_out = quoted(validation).cast("double") > 0
    else:
        is_held_out = functions.rand(seed) < (validation or 0)
    rows = df.select(*map(quoted, dict.fromkeys(names)), is_held_out.alias(_SPLIT))
    if partitions:
        rows = rows.repartition(partitions).sortWithinPartitions(_SPLIT, functions.rand(~seed))
    url = store.get_train_data_path(secrets.token_hex(6))
    try:
        rows.write.option("parquet.block.size", _ROW_GROUP_BYTES).partitionBy(_SPLIT).parquet(url)
        if store.exists(f"{url}/{_SPLIT}=__HIVE_DEFAULT_PARTITION__"):
            raise ArgumentError(f"Column {validation!r} has a null. Give each row 1 or true for validation, or else 0.")
        yield f"{url}/{_SPLIT}=false", f"{url}/{_SPLIT}=true"
    finally:
        with contextlib.suppress(FileNotFoundError):
            store.fs.rm(store.get_localized_path(url), recursive=True)
