"""The errors that Roundel raises."""

from horovod._errors import (
    ArgumentError,
    DeadlockError,
    HorovodInternalError,
    HostsUpdatedInterrupt,
    MismatchError,
    StallError,
    TensorTypeError,
)

__all__ = [
    "ArgumentError",
    "DeadlockError",
    "HorovodInternalError",
    "HostsUpdatedInterrupt",
    "MismatchError",
    "StallError",
    "TensorTypeError",
]
