"""The environment variables that Roundel sets for NCCL. The user's values are kept, unless a comment says why not."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from horovod._control.rpc import interface_addresses, is_loopback
from horovod._core.transport.cuda import driver
from horovod._core.transport.rendezvous import Rendezvous
from horovod._errors import ArgumentError
from horovod._settings import variables_set

_FIRST_WITH_SHARED_GPUS = (2, 30)


def prepare(address: str | None, rank: int, local_size: int, is_forced: bool) -> None:
    """Call at init(), since NCCL reads its variables once, perhaps for a process group of the user's.

    `address` is the one at which other hosts were shown to reach this rank. `is_forced` is ROUNDEL_TRANSPORT=nccl.
    """
    if address and not is_loopback(address):
        for name in [name for name, addresses in interface_addresses().items() if address in addresses][:1]:
            _set_default("NCCL_SOCKET_IFNAME", f"={name}")
    if is_forced and not dist.is_nccl_available():
        raise ArgumentError(
            "ROUNDEL_TRANSPORT is nccl, but this PyTorch has no NCCL. Install a CUDA build, or unset it."
        )
    if is_forced and local_size > torch.cuda.device_count():
        allow_shared_gpus(address, rank)


def allow_sharing_if_gpus_are_short(rendezvous: Rendezvous | None, has_gpus: bool) -> None:
    """Let NCCL's ranks share a GPU if some of them see the same GPUs, and outnumber those. All members call this."""
    if rendezvous is None or rendezvous.size == 1:
        return
    own = sorted(map(driver.gpu_identity, range(torch.cuda.device_count()))) if has_gpus else []
    users = collections.Counter(map(tuple, rendezvous.gather("visible", own)))
    if own and any(gpus and count > len(gpus) for gpus, count in users.items()):
        allow_shared_gpus(rendezvous.store.address, rendezvous.ranks[rendezvous.index])


def allow_shared_gpus(address: str | None, rank: int) -> None:
    """NCCL refuses two ranks on one GPU. Older releases allow it if they take the ranks for separate hosts."""
    if torch.cuda.nccl.version() >= _FIRST_WITH_SHARED_GPUS:
        _set_default("NCCL_MULTI_RANK_GPU_ENABLE", "1")
        return
    _set_default("NCCL_HOSTID", f"{socket.gethostname()}-{rank}-{os.getpid()}")
    if not address or is_loopback(address):
        _set_default("NCCL_SOCKET_IFNAME", "lo")


def _set_default(variable: str, value: str) -> None:
    """Set a variable unless the user has set it, in the environment or in one of NCCL's configuration files."""
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if re.search(rb"^%b=" % variable.encode(), Path(path).read_bytes(), re.MULTILINE):
                return
    os.environ.setdefault(variable, value)


@contextlib.contextmanager
def error_handling(is_elastic: bool) -> Iterator[None]:
    """Set the variables that ProcessGroupNCCL's constructor reads, for the length of that call.

    A fixed job keeps PyTorch's default, as DDP does: an NCCL error ends the process, and the kernels are never
    aborted while the script runs. An elastic job must outlive the error. There PyTorch only records it, and Roundel
    aborts the kernels itself, after it has made sure that the next commit() raises.
    """
    # After an error, PyTorch's watchdog sleeps four times this long. The default makes that a minute.
    wanted = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    if is_elastic:
        wanted |= {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
    wanted = {name: value for name, value in wanted.items() if name not in os.environ}
    if is_elastic:  # torchrun and many images set another mode, which would end the process or keep a partial sum.
        wanted["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    with variables_set(wanted):
        yield
