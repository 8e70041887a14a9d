"""The transport between the ranks of one host, through shared memory.

[Note: Shared memory]
For a small allreduce, every rank adds all slots. For a large one, each reduces its slice of a chunk, and all gather the
slices. Two ranks trade halves in place, which is quicker.

A waiting rank spins for a moment, depending on how well spinning has worked recently, and then sleeps. Each rank holds
a lockf lock on one byte of the file, and a waiting rank keeps checking that its peers still do. The slots shrink to
leave most of a small /dev/shm free for data loaders.

Ranks prove that they share memory by seeing each other's randomly named semaphores. All names are unlinked once every
rank has attached, and the launcher removes any that a kill leaves behind.
"""

from horovod._core.transport.shm.segment import share_memory
from horovod._core.transport.shm.transport import SharedMemory, segment_sizes
