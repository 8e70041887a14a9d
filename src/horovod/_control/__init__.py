"""The control plane that launchers and workers share. It imports no framework."""

from horovod._control.background import start_thread
from horovod._control.cores import usable_cores
from horovod._control.event_loop import EventLoop, Timer
from horovod._control.formatting import grouped, name_ranks, tabulate
from horovod._control.framing import FrameDecoder, FrameError, encode_frame
from horovod._control.match_rules import (
    JOIN,
    PLAIN,
    STRICT,
    can_shadow,
    is_strict,
    is_withdrawable,
    match_rule,
    priority_of,
    shadows_others,
)
from horovod._control.open_files import allow_more_open_files, allow_open_files
from horovod._control.placement import (
    ELASTIC_WORKER,
    SHARED_MEMORY_FOLDER,
    Credentials,
    Placement,
    new_job_id,
    new_secret,
    own_worker_number,
    place,
    shared_memory_prefix,
)
