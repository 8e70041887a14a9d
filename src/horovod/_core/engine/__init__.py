"""Matching the ranks' requests by name, and running the operations that are ready. It knows no optimizer.

[Note: Requests]
- An unnamed collective takes the next number of its kind, and the numbers restart at join() and at init().
- A name stays taken until its handle is synchronized or polled done, or the next blocking call returns.
- A request travels whole, in about a hundred bytes, so there is no cache of ids to keep in step. A message that equals
  a rank's own is not even decoded.
- If every rank sends the same requests and no earlier one is unmatched, they all run without the planner.
"""

from horovod._core.engine import tracing
from horovod._core.engine.engine import Engine, is_training_thread
from horovod._core.engine.operation import Operation, differences, in_rank_order
from horovod._core.engine.planner import Key, RequestList
from horovod._core.engine.tracing import Recorder, Span
from horovod._core.engine.uncompiled import uncompiled
