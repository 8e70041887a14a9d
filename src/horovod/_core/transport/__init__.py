"""Moving bytes and tensors between ranks. A transport knows nothing of the names of operations."""

from horovod._core.transport import nccl_settings
from horovod._core.transport.arithmetic import ReduceOp, combine
from horovod._core.transport.base import Mover, Transport, even_shares, offsets
from horovod._core.transport.communicator import CPU, Communicator
from horovod._core.transport.fusion import flatten, is_plain_memory, move_one
from horovod._core.transport.gpu import Launch
from horovod._core.transport.inline import Carried, payload_of
from horovod._core.transport.rendezvous import Rendezvous
from horovod._core.transport.streams import (
    HostCopy,
    SideStreams,
    StreamOrder,
    WriterStreams,
    is_capturing,
    order_for,
    refuse_capture,
)
