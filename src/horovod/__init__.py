"""Roundel: data-parallel training with Horovod's API, in pure Python."""

from horovod._installation import refuse_original_horovod as _refuse_original_horovod
from horovod.runner import run

__all__ = ["run"]

# The Horovod API level, which other tools parse. The distribution has its own version.
__version__ = "0.29.0"

_refuse_original_horovod()
