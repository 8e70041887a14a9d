"""The questions about a job that every framework module answers. Each raises ValueError before init()."""

from __future__ import annotations

import torch
import torch.distributed as dist

from horovod._core.runtime.session import current
from horovod._core.transport import accelerator


def rank() -> int:
    """This process's number in the job, from 0."""
    return current().placement.rank


def size() -> int:
    """The number of processes in the job."""
    return current().placement.size


def local_rank() -> int:
    """This process's number on its host."""
    return current().placement.local_rank


def local_size() -> int:
    """The number of the job's processes on this host."""
    return current().placement.local_size


def cross_rank() -> int:
    """This host's number among the hosts that have a process with this local rank."""
    return current().placement.cross_rank


def cross_size() -> int:
    """The number of hosts that have a process with this local rank."""
    return current().placement.cross_size


def is_homogeneous() -> bool:
    """Whether every host has the same number of processes."""
    return current().membership.is_homogeneous


def mpi_built() -> bool:
    """False: Roundel runs under mpirun, but never sends through MPI."""
    return False


def mpi_enabled() -> bool:
    """False, as mpi_built()."""
    return False


def mpi_threads_supported() -> bool:
    """False, as mpi_built(). Roundel's own collectives are safe from several threads."""
    return False


def gloo_built() -> bool:
    """Whether this PyTorch has Gloo."""
    return dist.is_gloo_available()


def gloo_enabled() -> bool:
    """Whether Gloo carries the CPU tensors that shared memory cannot."""
    return gloo_built()


def nccl_built() -> int:
    """The version of this PyTorch's NCCL as NCCL codes it (22605 for 2.26.5), or 0 without one."""
    if not dist.is_nccl_available():
        return 0
    major, minor, patch = accelerator.nccl.version()[:3]
    return int(major * 10000 + minor * 100 + patch)


def cuda_built() -> bool:
    """Whether this PyTorch was built for CUDA."""
    return torch.version.cuda is not None


def rocm_built() -> bool:
    """Whether this PyTorch was built for ROCm."""
    return torch.version.hip is not None


def ddl_built() -> bool:
    """False: Roundel does not use IBM's DDL."""
    return False


def ccl_built() -> bool:
    """False: Roundel does not use oneCCL."""
    return False
