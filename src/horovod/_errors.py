"""One error type for each kind of fault. Only HorovodInternalError is worth a retry."""


class HorovodInternalError(RuntimeError):
    """A peer or a link was lost. An elastic job recovers from it."""

    __module__ = "horovod.common.exceptions"


class MismatchError(RuntimeError):
    """Ranks disagree about an operation. Every rank raises it, and the job stays usable."""

    __module__ = "horovod.common.exceptions"


class ArgumentError(ValueError, RuntimeError):
    """A call is wrong on this rank, and nothing was sent.

    Horovod raises ValueError for some such calls and RuntimeError for others; a handler for either catches this.
    """

    __module__ = "horovod.common.exceptions"


class TensorTypeError(ArgumentError, TypeError):
    """A collective was given something other than a dense tensor on a device that it supports."""

    __module__ = "horovod.common.exceptions"
