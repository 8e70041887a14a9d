"""A default group on the roundel back end, for tests that run in ranks which other tests share."""

import contextlib

import torch.distributed as dist

import horovod.torch as hvd


@contextlib.contextmanager
def default_group():
    hvd.init_process_group()
    yield dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
