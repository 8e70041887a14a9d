"""What the coordinator knows about each worker: heartbeats, failures, stalls, deadlocks and mistakes."""

from horovod._control.health import error_report, mistakes
from horovod._control.health.events import (
    Dismissed,
    Event,
    Failed,
    Formed,
    LeftEarly,
    Notice,
    Shortage,
    Silent,
    StateLost,
    Stuck,
)
from horovod._control.health.generation import DEADLOCK, LOST, STALL, StallLimits
from horovod._control.health.link_check import CHECK_SECONDS, DIAL_SECONDS
from horovod._control.health.monitor import REVIEW_SECONDS, Monitor
from horovod._control.health.status import (
    ANY_RANK,
    CONNECTING,
    EVERY_KEY,
    GLOO_ON_ONE_HOST,
    HEARTBEAT_SECONDS,
    LINK,
    NEXT_GENERATION,
    OWN_GPU,
    POINT_TO_POINT,
    SHARED_MEMORY,
    TORCH_GROUP,
    Memory,
    Snapshot,
    Status,
    StepTime,
    Usage,
    Wait,
    name_group,
)
from horovod._control.health.worker_state import Error, Fault, WorkerState
