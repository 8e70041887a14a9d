"""The variables with which a worker starts."""

from __future__ import annotations

from collections.abc import Mapping

from horovod._control.placement import Placement, Ticket
from horovod.runner._protocol import Ready


def worker_environment(
    inherited: Mapping[str, str], placement: Placement, ticket: Ticket, host: Ready, master: tuple[str, int]
) -> dict[str, str]:
    """`master` is an address on rank 0's host that Roundel leaves free for the user's own process group."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, host.cores // placement.local_size)),
        "PYTHONUNBUFFERED": "1",
        "MASTER_ADDR": master[0],
        "MASTER_PORT": str(master[1]),
    }
    # Libraries such as Lightning read these, some of them at import.
    torchrun = {
        "RANK": str(placement.rank),
        "WORLD_SIZE": str(placement.size),
        "LOCAL_RANK": str(placement.local_rank),
        "LOCAL_WORLD_SIZE": str(placement.local_size),
    }
    return {
        **inherited,
        **{name: inherited.get(name) or value for name, value in defaults.items()},
        **torchrun,
        **placement.to_environment(),
        **ticket.to_environment(),
        "HOROVOD_HOSTNAME": host.hostname,
    }
