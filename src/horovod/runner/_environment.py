"""The variables with which a worker starts."""

from __future__ import annotations

import re
from collections.abc import Mapping

from horovod._control import Credentials, Placement

# These describe one host or one login, or hold a shell function, and would mislead elsewhere.
_HOST_SPECIFIC = re.compile(
    r"_|HOME|USER|LOGNAME|MAIL|SHELL|SHLVL|OLDPWD|HOST|HOSTNAME|DISPLAY|XAUTHORITY|TMPDIR|TMUX.*|KRB5CCNAME"
    r"|SSH_.*|XDG_(RUNTIME_DIR|SESSION_.*)|DBUS_.*|BASH_FUNC_.*|NVIDIA_VISIBLE_DEVICES|SLURMD_NODENAME"
)


def portable(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that are worth taking to another host."""
    return {
        name: value
        for name, value in environment.items()
        if not _HOST_SPECIFIC.fullmatch(name) and not value.startswith("() {")
    }


def worker_defaults(cores: int, ranks_on_machine: int, master: tuple[str, int], interfaces: str) -> dict[str, str]:
    """What the user may overrule. `master` is an address on rank 0's host, free for the user's own process group."""
    return {
        "OMP_NUM_THREADS": str(max(1, cores // ranks_on_machine)),
        "PYTHONUNBUFFERED": "1",
        "MASTER_ADDR": master[0],
        "MASTER_PORT": str(master[1]),
        **({"NCCL_SOCKET_IFNAME": f"={interfaces}"} if interfaces else {}),
    }


def worker_identity(placement: Placement, credentials: Credentials, host: str) -> dict[str, str]:
    place = placement.to_environment() | placement.to_torchrun_environment()
    return {**place, **credentials.to_environment(), "HOROVOD_HOSTNAME": host}
