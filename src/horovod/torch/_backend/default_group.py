"""A default process group for a Horovod script."""

from __future__ import annotations

import functools

import torch.distributed as dist

from horovod._core import lifecycle, session, torch_groups
from horovod._errors import ArgumentError
from horovod._patches import ddp
from horovod.torch._backend.process_group import NAME, check_pytorch_version


def init_process_group() -> None:
    """Call init(), and make the job's ranks the default group of torch.distributed. Every rank must call it.

    A default group that has these ranks already is kept. In an elastic job, each reset makes a new one.
    """
    lifecycle.init()
    ddp.follow_models()
    current = session.current()
    rank, size = current.placement.rank, current.placement.size
    if not dist.is_initialized():
        check_pytorch_version()
        group, store = torch_groups.open_default_group()
        dist.init_process_group(NAME, store=store, rank=rank, world_size=size, pg_options=group)
        current.default_group = session.DefaultGroup(functools.partial(_destroy, dist.group.WORLD), _create_again)
    elif (dist.get_rank(), dist.get_world_size()) != (rank, size):
        raise ArgumentError(
            f"This process is rank {dist.get_rank()} of {dist.get_world_size()} in the default group that exists, and "
            f"rank {rank} of {size} for Horovod. Call torch.distributed.destroy_process_group() first."
        )


def _create_again() -> None:
    init_process_group()
    ddp.move_to_default_group()


def _destroy(group: object) -> None:
    if dist.is_initialized() and dist.group.WORLD is group:  # The script may have destroyed or replaced it.
        dist.destroy_process_group()
