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
from horovod._core.transport.call_log import Call, CallLog, CallSite, Stage, Unfinished
from horovod._core.transport.communicator import Communicator
from horovod._core.transport.cuda import (
    ACCELERATOR,
    CudaBackend,
    HostCopy,
    LaunchRecorder,
    OwnGpuUnpickler,
    SideStreams,
    StreamOrder,
    WriterStreams,
    accelerator,
    allow_queries_during_capture,
    create_process_group,
    is_capturing,
    nccl_settings,
    order_for,
    own_gpu,
    refuse_capture,
    unpickle_on_own_gpu,
)
from horovod._core.transport.devices import DeviceBackend, has_backend, prepare_devices, register_device
from horovod._core.transport.fusion import PlainTensors, create_memory_file, flatten, is_plain_memory, move_one
from horovod._core.transport.host_levels import HostLevels, LevelsByAlltoall
from horovod._core.transport.private_store import private_store
from horovod._core.transport.rendezvous import Rendezvous, Store
from horovod._core.transport.torch_group import NO_TIMEOUT

register_device(ACCELERATOR, CudaBackend)
