"""Matching the ranks' requests by name, and running the operations that are ready. It knows no optimizer."""

from horovod._core.engine import tracing
from horovod._core.engine.engine import Engine, is_training_thread
from horovod._core.engine.operation import Operation, differences, in_rank_order
from horovod._core.engine.planner import Key, RequestList
from horovod._core.engine.tracing import Recorder, Span
from horovod._core.engine.uncompiled import uncompiled
