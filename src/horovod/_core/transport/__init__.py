"""Moving bytes and tensors between ranks. A transport does not know the names of operations.

`base` defines what a transport must provide, `rendezvous` how its ranks find each other, and `devices` how a type of
device is added. `communicator` chooses the transports of one process set.
"""

from horovod._core.transport.arithmetic import ReduceOp
from horovod._core.transport.base import (
    COMPLETED,
    CPU,
    FUSE_BELOW,
    MARSHAL_VERSION,
    Transport,
    Work,
    even_shares,
    offsets,
)
from horovod._core.transport.communicator import Communicator
from horovod._core.transport.cuda import (
    CudaBackend,
    HostCopy,
    SideStreams,
    StreamOrder,
    WriterStreams,
    is_capturing,
    order_for,
    refuse_capture,
)
from horovod._core.transport.devices import DeviceBackend, KernelLaunch, prepare_devices, register_device
from horovod._core.transport.fusion import PlainTensors, flatten, is_plain_memory, move_one
from horovod._core.transport.rendezvous import Rendezvous, Store
from horovod._core.transport.torch_group import private_store

register_device("cuda", CudaBackend)
