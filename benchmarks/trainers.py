"""Each way of training a model on several ranks."""

from __future__ import annotations

from collections.abc import Callable

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

import horovod.torch as hvd
from figures import ROUNDEL

Trainer = Callable[[nn.Module, Optimizer], "tuple[nn.Module, Optimizer]"]

ALONE, LOCAL_SGD = "alone", "local SGD"
SHARDED, ZERO = "sharded", "ddp with ZeRO"
LOCAL_STEPS = 8
POWERSGD_RANK = 4


def _roundel(options: Callable[[], dict] = dict) -> Trainer:
    def distribute(model: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        return model, hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options())

    return distribute


def _ddp(**options: object) -> Trainer:
    # The two fixed settings save DDP work that these models do not need.
    return lambda model, optimizer: (
        nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False, **options),
        optimizer,
    )


def _ddp_powersgd(model: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
    # One bucket, because on Gloo the hooks of several can start their collectives in different orders.
    model, optimizer = _ddp(bucket_cap_mb=1024)(model, optimizer)
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=POWERSGD_RANK, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model, optimizer


def _ddp_zero(model: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
    options = {name: optimizer.defaults[name] for name in ("lr", "fused")}
    sharded = ZeroRedundancyOptimizer(list(model.parameters()), type(optimizer), **options)
    return _ddp()(model, sharded)


def _ddp_on(backend: str) -> Trainer:
    return lambda model, optimizer: _ddp(process_group=dist.new_group(backend=backend))(model, optimizer)


def _fsdp_on(backend: str) -> Trainer:
    def distribute(model: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        mesh = DeviceMesh.from_group(dist.new_group(backend=backend), "cpu")
        for layer in model.children():
            if sum(each.numel() for each in layer.parameters()) > 100_000:
                fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh), type(optimizer)(
            model.parameters(), **optimizer.defaults | {"fused": None}
        )

    return distribute


BACKENDS = {
    f"{kind} on {backend}": trainer(backend)
    for kind, trainer in {"DDP": _ddp_on, "FSDP2": _fsdp_on}.items()
    for backend in ("roundel", "gloo")
}
DDP_SETTINGS = {
    "ddp, default": _ddp(),
    "ddp, static_graph": _ddp(static_graph=True),
    "ddp, batched copies": _ddp(batched_grad_copy=True),
    "ddp, 5 MB buckets": _ddp(bucket_cap_mb=5),
    "ddp, 100 MB buckets": _ddp(bucket_cap_mb=100),
}
SHRUNK = {
    "bf16": _roundel(lambda: {"compression": hvd.Compression.bf16}),
    "int8": _roundel(lambda: {"compression": hvd.Compression.int8()}),
    "int4": _roundel(lambda: {"compression": hvd.Compression.int4()}),
    "PowerSGD": _roundel(lambda: {"compression": hvd.Compression.powersgd(POWERSGD_RANK)}),
    LOCAL_SGD: _roundel(lambda: {"average_weights_every": LOCAL_STEPS}),
    "ddp's PowerSGD": _ddp_powersgd,
}
SHARDING = {SHARDED: _roundel(lambda: {"shard_state": True}), ZERO: _ddp_zero}
TRAINERS = {
    ROUNDEL: _roundel(),
    **DDP_SETTINGS,
    **SHRUNK,
    **SHARDING,
    **BACKENDS,
    ALONE: lambda model, optimizer: (model, optimizer),
}
