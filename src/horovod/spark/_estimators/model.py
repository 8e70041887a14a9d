"""transform(): adding a trained model's predictions to a DataFrame."""

from __future__ import annotations

import pickle
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from horovod._errors import ArgumentError
from horovod._extras import require
from horovod.common.util import env
from horovod.spark._estimators.params import Stage
from horovod.spark._tables import VECTOR, Column, quoted, require_columns, require_exact, to_array

# isort: split
import pyarrow as pa
import pyspark.ml
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import functions, types

Predictor = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]  # from a batch of features to a batch of outputs

_BATCH_ROWS = 256
_RESULTS = "roundel_predictions"
_SPARK_TYPES = {
    "float32": "float",
    "int8": "byte",
    "int16": "short",
    "int32": "int",
    "int64": "long",
}


class HorovodModel(Stage, pyspark.ml.Model):
    """A trained model. transform() adds a column `<label>__output` for each label, or those of setOutputCols()."""

    _declared: ClassVar[Mapping[str, Any]] = dict.fromkeys(
        ("_metadata", "feature_columns", "history", "label_columns", "model", "outputCols", "run_id")
    )

    def getOutputCols(self) -> list[str]:
        return list(self.getOrDefault("outputCols") or [f"{name}__output" for name in self.getLabelColumns()])

    def _predictor(self) -> Predictor:
        """Return a function that can be pickled, and that runs the model on the CPU."""
        raise NotImplementedError

    def _dtypes(self) -> dict[str, str]:
        """Name the type to which each feature's integers are converted, where that is known."""
        return {}

    def _environment(self) -> dict[str, str]:
        return {}

    def _transform(self, df: Any) -> Any:
        require("pandas", "spark")
        names, labels, outputs = self.getFeatureColumns(), self.getLabelColumns(), self.getOutputCols()
        require_columns(df, names)
        if isinstance(self.getOrDefault("outputCols"), str) or len(outputs) != len(labels):
            raise ArgumentError(
                f"setOutputCols needs a list of {len(labels)} names, one for each of the labels {labels}."
            )
        columns = {name: Column(*fields) for name, fields in (self.getOrDefault("_metadata") or {}).items()}
        inputs, predictor = [_without_nulls(df, name) for name in names], self._predictor()
        sample = predictor(_sample(df, names, inputs, columns))
        if len(sample) < len(labels):
            raise ArgumentError(f"The model has {len(sample)} outputs, and needs one for each of the labels {labels}.")
        shapes = [columns[name].shape if name in columns else None for name in names]
        df = df.withColumn(_RESULTS, self._udf(predictor, shapes)(*inputs))
        for at, (label, output) in enumerate(zip(labels, outputs, strict=True)):
            kind = columns[label].kind if label in columns else "float64"
            df = df.withColumn(output, _like_label(functions.col(_RESULTS)[str(at)], sample[at][0].size, kind))
        return df.drop(_RESULTS)

    def _udf(self, predictor: Predictor, shapes: Sequence[Any]) -> Any:
        import pandas

        # Spark sends `predict` to its executors, so that must not refer to `self`.
        pickled, environment, dtypes = self._pickle(predictor), self._environment(), self._dtypes()
        names, outputs = self.getFeatureColumns(), len(self.getLabelColumns())

        def predict(batches: Iterator[Any]) -> Iterator[Any]:
            # Unpickling imports the framework, which reads these. They must not stay, since Spark reuses this process.
            with env(**environment):
                predictor = pickle.loads(pickled)
            for batch in batches:
                features = batch if isinstance(batch, tuple) else (batch,)
                for start in range(0, len(features[0]), _BATCH_ROWS):
                    parts = (pa.array(each.iloc[start : start + _BATCH_ROWS], from_pandas=False) for each in features)
                    arrays = [to_array(*column) for column in zip(parts, names, shapes, strict=True)]
                    for array, name in zip(arrays, names, strict=True):
                        require_exact(array, name, dtypes.get(name))
                    results = predictor(arrays)[:outputs]
                    rows = (list(np.asarray(result, np.float64).reshape(len(result), -1)) for result in results)
                    yield pandas.DataFrame({str(at): row for at, row in enumerate(rows)})

        # Spark tells the kinds of pandas UDF apart by their annotations.
        arguments: Any = pandas.Series if len(names) == 1 else typing.Tuple[pandas.Series, ...]  # noqa: UP006
        predict.__annotations__ = {"batches": typing.Iterator[arguments], "return": typing.Iterator[pandas.DataFrame]}
        fields = [types.StructField(str(at), types.ArrayType(types.DoubleType())) for at in range(outputs)]
        return functions.pandas_udf(predict, types.StructType(fields))


def _without_nulls(df: Any, name: str) -> Any:
    """Return a feature as numbers or arrays. Spark checks it for nulls, which pandas would turn into NaN."""
    column, kind = quoted(name), df.schema[name].dataType
    values = vector_to_array(column) if isinstance(kind, VectorUDT) else column
    refusal = functions.raise_error(functions.lit(f"Column {name!r} has a null. Drop such rows, or fill them in."))
    return functions.when(_has_null(column, kind), refusal).otherwise(values)


def _has_null(column: Any, kind: Any) -> Any:
    if isinstance(kind, types.ArrayType):
        return column.isNull() | functions.exists(column, lambda each: _has_null(each, kind.elementType))
    return column.isNull()


def _sample(df: Any, names: Sequence[str], inputs: Sequence[Any], columns: Mapping[str, Column]) -> list[np.ndarray]:
    """Return a row of features, whose outputs show the new columns' types. Only a hand-built Model must read one."""
    if all(name in columns for name in names):
        kinds = (np.int64 if _holds_integers(df.schema[name].dataType) else np.float64 for name in names)
        return [np.zeros((1, *columns[name].shape), kind) for name, kind in zip(names, kinds, strict=True)]
    if (row := df.select(*inputs).first()) is None:
        raise ArgumentError("The DataFrame has no rows, and a Model that fit() did not make needs one.")
    return [to_array(pa.array([value]), name) for name, value in zip(names, row, strict=True)]


def _holds_integers(kind: Any) -> bool:
    if isinstance(kind, types.ArrayType):
        return _holds_integers(kind.elementType)
    return isinstance(kind, types.IntegralType) or (isinstance(kind, types.DecimalType) and kind.scale == 0)


def _like_label(values: Any, width: int, kind: str) -> Any:
    """Return a vector, or a number of the label's own type if both the label and the prediction are single numbers."""
    if width != 1 or kind in (VECTOR, "array"):
        return array_to_vector(values)
    if kind == "bool":
        return values[0] >= 0.5
    number = values[0] if kind.startswith("float") else functions.bround(values[0])
    return number.cast(_SPARK_TYPES.get(kind, "double"))
