"""How the ranks of a job find each other, under each launcher."""

from horovod._core.bootstrap import mpi
from horovod._core.bootstrap.child_processes import (
    ParentWorker,
    comes_from_fork_server,
    hold_rank,
    is_multiprocessing_child,
    parent_worker,
    parents_placement,
    release_rank,
)
from horovod._core.bootstrap.embedded_coordinator import close_coordinators, report_connected
from horovod._core.bootstrap.launchers import HOROVODRUN, detect
from horovod._core.bootstrap.membership import (
    Membership,
    connect,
    export_placement,
    meet,
    meet_next_generation,
    own_host,
)
from horovod._core.bootstrap.stores import CoordinatorStore
from horovod._core.bootstrap.torch_store import meet_group
