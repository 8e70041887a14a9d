"""Each library under test, behind the few calls that the workers need."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

Trainer = tuple[nn.Module, Optimizer]


class Library(NamedTuple):
    rank: int
    size: int
    sum_in_place: Callable[[torch.Tensor], object]
    gather: Callable[[object], list]
    distribute: Callable[[nn.Module, Optimizer], Trainer]
    barrier: Callable[[], object]


@contextmanager
def horovod() -> Iterator[Library]:
    import horovod.torch as hvd

    def sum_in_place(tensor: torch.Tensor) -> None:
        hvd.allreduce_(tensor, name=f"sum.{tensor.numel()}", op=hvd.Sum)

    def distribute(model: nn.Module, optimizer: Optimizer) -> Trainer:
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        return model, hvd.DistributedOptimizer(optimizer, model.named_parameters())

    hvd.init()
    yield Library(hvd.rank(), hvd.size(), sum_in_place, hvd.allgather_object, distribute, hvd.barrier)
    hvd.shutdown()


@contextmanager
def gloo() -> Iterator[Library]:
    def gather(value: object) -> list:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def distribute(model: nn.Module, optimizer: Optimizer) -> Trainer:
        # Both settings save DDP work that these models do not need.
        ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
        return ddp, optimizer

    dist.init_process_group("gloo")
    yield Library(dist.get_rank(), dist.get_world_size(), dist.all_reduce, gather, distribute, dist.barrier)
    dist.destroy_process_group()


LIBRARIES: dict[str, Callable[[], AbstractContextManager[Library]]] = {"horovod": horovod, "gloo": gloo}
