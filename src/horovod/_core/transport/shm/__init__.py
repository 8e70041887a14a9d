"""The transport between the ranks of one host, through shared memory."""

from horovod._core.transport.shm.segment import share_memory
from horovod._core.transport.shm.transport import SharedMemory, segment_sizes
