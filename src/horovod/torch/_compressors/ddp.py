"""Quantized gradients for DistributedDataParallel, on any back end of torch.distributed.

The hook makes its calls in a group of its own, so that they cannot mix with DDP's or the script's. They run on a stream
of their own on a GPU, and on a thread of their own on the CPU, so that they overlap the backward pass.
"""

import concurrent.futures
import dataclasses
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from horovod._core import COMPLETED, LevelsByAlltoall, Work, accelerator, elastic, is_initialized
from horovod._settings import Settings
from horovod.torch._plain_gather import allgather_json

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclasses.dataclass(eq=False)
class _Parameter:
    name: str


class _Connection:
    """The hook's own group, with the ranks of `parent`. All of them make it together."""

    def __init__(self, parent: Any) -> None:
        ranks, is_subgroup = dist.get_process_group_ranks(parent), parent is not dist.group.WORLD
        group: Any = dist.new_group(ranks, backend=dist.get_backend(parent), use_local_synchronization=is_subgroup)
        self.parent, self.group = parent, group
        hosts = allgather_json(repr(_own_host()), group)
        members = [[rank for rank, its in enumerate(hosts) if its == host] for host in dict.fromkeys(hosts)]
        self.levels = LevelsByAlltoall(self._start_alltoall, members, dist.get_rank(group))

    def _start_alltoall(
        self, source: torch.Tensor, target: torch.Tensor, outgoing: Sequence[int], incoming: Sequence[int]
    ) -> Work:
        work: Any = dist.all_to_all_single(target, source, list(incoming), list(outgoing), self.group, async_op=True)
        return work or COMPLETED


class QuantizedHook:
    """The state of the hook. DDP checks the annotations of reduce(), so this module does not postpone them."""

    def __init__(self, compressor: Any, process_group: Any) -> None:
        self._compressor = compressor
        self._is_for_default_group = process_group is None or process_group is dist.group.WORLD
        self._connection: _Connection | None = None
        if not (is_initialized() and elastic.is_awaiting_sync()):
            self._connection = _Connection(process_group or dist.group.WORLD)
        self._parameters: dict[torch.Tensor, _Parameter] = {}
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "roundel-ddp-hook")
        self._streams: dict[torch.device, Any] = {}

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        connection = self._connection
        if connection is None or (self._is_for_default_group and connection.parent is not dist.group.WORLD):
            self._connection = _Connection(dist.group.WORLD)  # An elastic job has new ranks.
            self._compressor._start_again()
        # They are named in the order of their first bucket, which is the same in every run of a script.
        known = self._parameters
        parameters = [known.setdefault(tensor, _Parameter(str(len(known)))) for tensor in bucket.parameters()]
        buffer = bucket.buffer()
        counts = [tensor.numel() for tensor in bucket.parameters()]
        if buffer.is_cpu:
            outcome: torch.futures.Future[Any] = torch.futures.Future()
            self._thread.submit(self._average, buffer, parameters, counts).add_done_callback(outcome.set_result)
            return outcome.then(lambda done: done.value().result())  # An error then reaches backward().
        stream = self._streams.get(buffer.device) or self._streams.setdefault(
            buffer.device, accelerator.Stream(buffer.device)
        )
        stream.wait_stream(accelerator.current_stream(buffer.device))
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=[buffer.device])
        with accelerator.stream(stream):
            future.set_result(self._average(buffer, parameters, counts))
        return future

    @torch.no_grad()
    def _average(self, buffer: torch.Tensor, parameters: list[_Parameter], counts: list[int]) -> torch.Tensor:
        assert self._connection is not None
        group, levels = self._connection.group, self._connection.levels
        size = group.size()
        if levels.hosts == 1 or not buffer.is_floating_point() or sum(counts) != len(buffer):
            dist.all_reduce(buffer.div_(size), group=group)
        else:
            self._compressor._begin_bucket(parameters)
            self._compressor._sum(levels, parameters, buffer.split(counts), 1 / size)
        return buffer


def _own_host() -> tuple[Any, ...]:
    """As in a Horovod job, ranks are on one host if they share its memory. ROUNDEL_TRANSPORT=gloo sets each apart."""
    if Settings.from_environment().transport == "gloo":
        return (dist.get_rank(),)
    status = os.stat("/dev/shm")
    return socket.gethostname(), _BOOT_ID.read_text(), status.st_dev, status.st_ino
