"""The state between init() and shutdown(): process sets, and the generations of an elastic job."""

from horovod._core.runtime import basics, elastic, lifecycle, mixed_apis, objects, session, torch_groups, watched_job
from horovod._core.runtime.basics import (
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    is_homogeneous,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    rocm_built,
    size,
)
from horovod._core.runtime.groups import Group
from horovod._core.runtime.lifecycle import init, shutdown
from horovod._core.runtime.objects import allgather_object
from horovod._core.runtime.point_to_point import PointToPoint
from horovod._core.runtime.process_sets import (
    ProcessSet,
    check_process_set,
    engine_if_member,
    engine_of,
    find_process_set,
    global_process_set,
    index_in,
    registered,
    root_in,
    unregistered_error,
)
from horovod._core.runtime.registration import add_process_set, remove_process_set
from horovod._core.runtime.session import is_initialized
from horovod._core.runtime.timeline_calls import start_timeline, stop_timeline
