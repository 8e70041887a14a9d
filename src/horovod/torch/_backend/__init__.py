"""The torch.distributed back end: `init_process_group("roundel")`, on the engine and the transports of `hvd`."""

from horovod.torch._backend.default_group import init_process_group
from horovod.torch._backend.process_group import IS_SUPPORTED, NAME, register
