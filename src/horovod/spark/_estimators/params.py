"""Spark ML parameters that are declared in a table, and that are saved by pickling."""

from __future__ import annotations

import base64
import difflib
import pickle
from collections.abc import Mapping
from typing import Any, ClassVar

import cloudpickle

from horovod._errors import ArgumentError
from horovod._extras import require

require("pyspark", "spark")

from pyspark.ml.param import Param, Params  # noqa: E402
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReadable, MLReader, MLWritable, MLWriter  # noqa: E402

_FORMAT = 1
# Horovod's accessors are named after their parameters, except for these.
_ACCESSORS = {
    "inmemory_cache_all": "InMemoryCacheAll",
    "num_gpus": "NumGPUs",
    "outputCols": "OutputCols",
    "shuffle_buffer_size": "ShufflingBufferSize",
    "train_reader_num_workers": "TrainReaderNumWorker",
    "val_reader_num_workers": "ValReaderNumWorker",
}


class Stage(Params, MLReadable, MLWritable):
    """A stage of a pipeline. Each entry of a subclass's `_declared` becomes a Param with a getter and a setter."""

    _declared: ClassVar[Mapping[str, Any]] = {}  # the default of each parameter that the class adds

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in vars(cls).get("_declared", ()):
            setattr(cls, name, Param(Params._dummy(), name, name.strip("_").replace("_", " ")))
            title = _ACCESSORS.get(name) or name.title().replace("_", "")
            accessors = {
                f"get{title}": lambda self, name=name: self.getOrDefault(name),
                f"set{title}": lambda self, value, name=name: self.setParams(**{name: value}),
            }
            for accessor, method in accessors.items():
                if accessor not in vars(cls):
                    setattr(cls, accessor, method)

    def __init__(self, **params: Any) -> None:
        super().__init__()
        for base in reversed(type(self).__mro__):
            self._setDefault(**vars(base).get("_declared", {}))
        self.setParams(**params)

    def setParams(self, **params: Any) -> Any:
        """Set parameters by name, and return this object. None means the default."""
        for name, value in params.items():
            if not self.hasParam(name):
                close = difflib.get_close_matches(name, [parameter.name for parameter in self.params], 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise TypeError(f"{type(self).__name__} has no parameter {name!r}.{hint}")
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: value})
        return self

    def hasParam(self, paramName: str) -> bool:
        return isinstance(getattr(type(self), paramName, None), Param)

    def _values_to_save(self) -> dict[str, Any]:
        return {param.name: self.getOrDefault(param) for param in self.params if self.isSet(param)}

    def _pickle(self, value: Any) -> bytes:
        return bytes(cloudpickle.dumps(value))

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls)


class _Writer(MLWriter):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage

    def saveImpl(self, path: str) -> None:
        # One pickle holds all values, so that an optimizer still refers to its model's parameters.
        pickled = base64.b64encode(self._stage._pickle(self._stage._values_to_save())).decode()
        DefaultParamsWriter.saveMetadata(self._stage, path, self.sc, {"format": _FORMAT, "pickle": pickled}, {})


class _Reader(MLReader):
    def __init__(self, kind: type[Stage]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Stage:
        metadata, expected = DefaultParamsReader.loadMetadata(path, self.sc), self._kind.__name__
        if (found := metadata.get("format")) != _FORMAT:
            origin = "a later Roundel. Upgrade this one" if found else "Horovod or another library. Load it with that"
            raise ArgumentError(f"{path} was saved by {origin}.")
        if metadata["class"] != f"{self._kind.__module__}.{expected}":
            raise ArgumentError(f"{path} holds a {metadata['class']}, not a {expected}. Load it with that class.")
        stage = self._kind(**pickle.loads(base64.b64decode(metadata["pickle"])))
        return stage._resetUid(metadata["uid"])
