"""How the ranks of a job find each other, under each launcher."""

from horovod._core.bootstrap import mpi
from horovod._core.bootstrap.hosting import finish_step
from horovod._core.bootstrap.membership import Membership, meet, meet_next_generation, own_host
from horovod._core.bootstrap.mpi import is_communicator
