"""The collectives and the questions about a job, at Horovod's path for them. No MPI is involved."""

from horovod._core import exports as _exports
from horovod._core.exports import *  # noqa: F403
from horovod._errors import HorovodInternalError
from horovod.common import process_sets as _process_sets  # noqa: F401 (see [Note: Pickled names])
from horovod.common import reduce_ops as _reduce_ops  # noqa: F401
from horovod.torch import _ops
from horovod.torch._joining import join
from horovod.torch._ops import *  # noqa: F403

__all__ = ["HorovodInternalError", "join"]
__all__ += _ops.__all__
__all__ += _exports.__all__
