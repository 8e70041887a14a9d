"""One error type for each kind of fault. Only HorovodInternalError is worth a retry."""


class HorovodInternalError(RuntimeError):
    """A peer or a link was lost. An elastic job recovers from it."""


class StallError(HorovodInternalError):
    """A wait has passed the stall limit. An elastic job goes on without the late rank."""


class DeadlockError(RuntimeError):
    """Ranks wait for each other in different operations. It is a bug in the script, and is never retried."""


class HostsUpdatedInterrupt(RuntimeError):
    """Workers are to join or leave an elastic job. Every rank raises it from the same commit()."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class MismatchError(RuntimeError):
    """Ranks disagree about an operation. Every rank raises it, and the job stays usable."""


class ArgumentError(ValueError, RuntimeError):
    """A call is wrong on this rank, and nothing was sent.

    Horovod raises ValueError for some such calls and RuntimeError for others; a handler for either catches this.
    """


class TensorTypeError(ArgumentError, TypeError):
    """A collective was given something other than a dense tensor on a device that it supports."""


for _value in list(globals().values()):
    if isinstance(_value, type):
        _value.__module__ = "horovod.common.exceptions"  # See [Note: Pickled names].
