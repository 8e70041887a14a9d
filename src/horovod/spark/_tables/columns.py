"""Turning a column of numbers, arrays or Spark vectors into one NumPy array, with a row for each of the table's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from horovod._errors import ArgumentError

VECTOR = "vector"
_VECTOR_FIELDS = ["type", "size", "indices", "values"]  # Spark stores a dense or sparse vector as this struct.
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


class Column(NamedTuple):
    kind: str  # VECTOR, "array", or NumPy's name for a scalar's type
    shape: tuple[int, ...]  # of one row's value


def column_of(values: pa.Array, name: str) -> Column:
    array = to_array(values, name)
    kind = VECTOR if is_vector(values.type) else "array" if array.ndim > 1 else array.dtype.name
    return Column(kind, array.shape[1:])


def is_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == _VECTOR_FIELDS


def to_array(values: pa.Array, name: str, shape: Sequence[int] | None = None) -> np.ndarray:
    """Return a column's values, or raise an error that names it. `shape` is what earlier rows had."""
    array = _convert(values, name)
    if shape is not None and array.shape[1:] != tuple(shape):
        raise _ragged(name, list(shape), list(array.shape[1:]))
    return array


def require_exact(array: np.ndarray, name: str, dtype: str | None) -> None:
    """Raise if a column has an integer outside the range in which `dtype`, the model's type for it, has them all."""
    if dtype is None or array.dtype.kind not in "iu" or not array.size:
        return
    if dtype in _SIGNIFICANT_BITS:
        lowest, highest = -(2 ** _SIGNIFICANT_BITS[dtype]), 2 ** _SIGNIFICANT_BITS[dtype]
    elif dtype.startswith(("int", "uint")):
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        return
    for value in (int(array.min()), int(array.max())):
        if not lowest <= value <= highest:
            raise ArgumentError(
                f"Column {name!r} has the integer {value}, and the model takes it as {dtype}, which is exact only from "
                f"{lowest} to {highest}. For ids, number them from 0 or give the model a wider type. If rounding does "
                'no harm, say so by casting the column to "double".'
            )


def _convert(values: pa.Array, name: str) -> np.ndarray:
    kind = values.type
    if values.null_count:
        raise ArgumentError(f"Column {name!r} has a null. Drop such rows, as with df.dropna(), or fill them in.")
    if is_vector(kind):
        return _densify(values, name)
    if isinstance(kind, _LISTS):
        width = _common_length(pc.list_value_length(values).to_numpy(), name)
        inner = _convert(values.flatten(), name)
        return inner.reshape(len(values), width, *inner.shape[1:])
    if pa.types.is_decimal(kind):
        return _convert(_from_decimals(values, name), name)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.asarray(values.to_numpy(zero_copy_only=False))
    raise ArgumentError(
        f"Column {name!r} has type {kind}, and training needs numbers, arrays of numbers or vectors. "
        "Encode it first, as with pyspark.ml.feature.StringIndexer, or decode it in a transformation_fn."
    )


def _from_decimals(values: pa.Array, name: str) -> pa.Array:
    """Decimals without a fraction are integers. Databases often give ids that type."""
    if values.type.scale > 0:
        return values.cast(pa.float64())
    try:
        return values.cast(pa.int64())
    except pa.ArrowInvalid:
        raise ArgumentError(
            f'Column {name!r} has an integer that int64 cannot hold. If rounding does no harm, cast it to "double".'
        ) from None


def _densify(vectors: pa.StructArray, name: str) -> np.ndarray:
    _, sizes, indices, values = vectors.flatten()
    counts, is_sparse = pc.list_value_length(values).to_numpy(), sizes.is_valid().to_numpy(zero_copy_only=False)
    width = _common_length(np.where(is_sparse, sizes.fill_null(0).to_numpy(), counts), name)
    dense = np.zeros((len(vectors), width))
    numbers, is_sparse_number = values.flatten().to_numpy(), is_sparse.repeat(counts)
    dense[~is_sparse] = numbers[~is_sparse_number].reshape(np.count_nonzero(~is_sparse), width)
    dense[np.flatnonzero(is_sparse).repeat(counts[is_sparse]), indices.flatten().to_numpy()] = numbers[is_sparse_number]
    return dense


def _common_length(lengths: np.ndarray, name: str) -> int:
    if len(lengths) and lengths.min() != lengths.max():
        raise _ragged(name, [int(lengths.min())], [int(lengths.max())])
    return int(lengths.max(initial=0))


def _ragged(name: str, one: list[int], other: list[int]) -> ArgumentError:
    return ArgumentError(
        f"Column {name!r} is ragged: it has rows of shape {one} and of shape {other}. Pad or cut them to one length."
    )


def reshaped(array: Any, shape: Sequence[int | None] | None, name: str) -> Any:
    """Give a batch the shape that a model takes. `shape` starts with -1 or None for the rows, or leaves them out."""
    if shape is None:
        return array
    sizes = [-1 if size is None else size for size in shape]
    sizes = sizes[1:] if sizes[:1] == [-1] else sizes
    try:
        return array.reshape(len(array), *sizes)
    except ValueError:
        raise ArgumentError(
            f"Column {name!r} has {math.prod(array.shape[1:])} values in each row, which do not fit the shape "
            f"{list(shape)}. Correct that shape, or the column."
        ) from None
