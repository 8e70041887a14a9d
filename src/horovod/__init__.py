"""Roundel: data-parallel training with Horovod's API, in pure Python."""

from horovod._installation import HOROVOD_VERSION as _HOROVOD_VERSION
from horovod._installation import refuse_original_horovod as _refuse_original_horovod
from horovod._missing_modules import explain_on_import as _explain_on_import
from horovod.runner import run

__all__ = ["run"]

__version__ = _HOROVOD_VERSION

_refuse_original_horovod()
_explain_on_import()
