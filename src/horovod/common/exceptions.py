"""The errors that Roundel raises."""

from horovod._errors import ArgumentError, HorovodInternalError, MismatchError, TensorTypeError

__all__ = ["ArgumentError", "HorovodInternalError", "MismatchError", "TensorTypeError"]
