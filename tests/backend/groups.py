"""A default group on the roundel back end, for tests that run in ranks which other tests share."""

import contextlib

import pytest
import torch.distributed as dist

import horovod.torch as hvd
from horovod.torch._backend.process_group import IS_SUPPORTED

needs_the_back_end = pytest.mark.skipif(not IS_SUPPORTED, reason="the back end needs a later PyTorch")


@contextlib.contextmanager
def default_group():
    hvd.init_process_group()
    yield dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
