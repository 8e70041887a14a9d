"""Moving bytes and tensors between ranks. A transport does not know the names of operations.

`base` defines what a transport must provide, `rendezvous` how its ranks find each other, and `devices` how a type of
device is added. `communicator` chooses the transports of one process set.
"""

from horovod._core.transport.arithmetic import ReduceOp
from horovod._core.transport.base import COMPLETED, FUSE_BELOW, Transport, Work, even_shares, offsets
from horovod._core.transport.communicator import CPU, Communicator
from horovod._core.transport.cuda import (
    CudaBackend,
    HostCopy,
    SideStreams,
    StreamOrder,
    WriterStreams,
    is_capturing,
    order_for,
    private_store,
    refuse_capture,
)
from horovod._core.transport.devices import DeviceBackend, Launch, prepare_devices, register_device
from horovod._core.transport.fusion import PlainTensors, flatten, is_plain_memory, move_one
from horovod._core.transport.rendezvous import Rendezvous, Store

register_device("cuda", CudaBackend)
