"""The Lightning strategy that trains through Roundel."""

from __future__ import annotations

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import torch

import horovod.torch as hvd
from horovod._core import ACCELERATOR, accelerator
from horovod._errors import ArgumentError
from horovod._patches.lightning_plugins import BatchNormSync, JobEnvironment
from horovod.lightning import _packages
from horovod.torch._compressors import ErrorFeedback
from horovod.torch._optimizer import parameters_of
from horovod.torch.optimizer import _DistributedOptimizer

if TYPE_CHECKING:
    from lightning.pytorch.strategies import ParallelStrategy as _Base
else:
    _Base = object  # The real base class is chosen at run time, in _packages.py.

_OPS = {"mean": hvd.Average, "avg": hvd.Average, "sum": hvd.Sum, "min": hvd.Min, "max": hvd.Max, "product": hvd.Product}


class HorovodStrategy(_Base):
    """Data-parallel training with one process for each device, which a launcher such as horovodrun starts.

    Gradients are averaged, and the learning rate is left as it is. `compression` and `shard_state` are
    DistributedOptimizer's. For its other options, wrap the optimizer yourself in configure_optimizers().
    """

    strategy_name = "horovod"
    is_distributed = True  # Without this, Lightning gives every rank all the data.
    parallel_devices: Any  # the Trainer fills it in
    _shard_state: Any = False
    _origin: tuple[type, str] | None = None

    def __init__(
        self,
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        *,
        compression: Any = hvd.Compression.none,
        shard_state: bool | Literal["elementwise", "per_tensor"] = False,
    ) -> None:
        from horovod._patches.torchmetrics import sync_over_job

        self.cluster_environment = JobEnvironment()
        self._accelerator, self.parallel_devices = accelerator, parallel_devices
        self._checkpoint_io, self._precision_plugin = checkpoint_io, precision_plugin
        self._compression, self._shard_state = compression, shard_state
        self._batch_norm_sync = BatchNormSync()
        for package in _packages.PACKAGES.values():
            package.utilities.rank_zero_only.rank = hvd.rank()
        sync_over_job()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._origin is None:
            return super().__reduce_ex__(protocol)
        return _packages.blank, self._origin, self.__getstate__()

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        if self._origin is None:
            devices, package = self.__dict__.pop("parallel_devices"), _packages.package_of(accelerator)
            own_class: Any = type(self)
            self.__class__ = _packages.class_for(own_class, package)
            super().__init__(None, devices, self.cluster_environment, self._checkpoint_io, self._precision_plugin)
        self._accelerator = accelerator

    @property
    def root_device(self) -> torch.device:
        """The device at this rank's local rank. Where a host has more ranks than devices, ranks share them."""
        devices = self.parallel_devices
        # devices=1 means one GPU for each rank.
        if len(devices) == 1 and devices[0].type == ACCELERATOR and not devices[0].index:
            return torch.device(ACCELERATOR, self.local_rank % accelerator.device_count())
        return devices[self.local_rank % len(devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def optimizers(self) -> list[Any]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Any]) -> None:
        """Here, and not in setup(), since a callback may put new ones in place."""
        for number, optimizer in enumerate(optimizers):
            if not isinstance(optimizer, _DistributedOptimizer) and (parameters := parameters_of(optimizer)):
                known = {parameter: name for name, parameter in self.lightning_module.named_parameters()}
                names = [
                    (known.get(parameter, f"optimizer {number}, {at}"), parameter)
                    for at, parameter in enumerate(parameters)
                ]
                compression = self._compression
                if number > 0 and isinstance(compression, ErrorFeedback):  # It keeps one optimizer's remainders.
                    compression = copy.deepcopy(compression)
                hvd.DistributedOptimizer(optimizer, names, compression, shard_state=self._shard_state)
        super(HorovodStrategy, type(self)).optimizers.fset(self, optimizers)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Every rank calls this for a checkpoint, and only rank 0's answer is saved."""
        optimizer = getattr(optimizer, "optimizer", optimizer)  # Lightning may pass its own wrapper
        if not getattr(optimizer, "shard_state", False):
            return optimizer.state_dict()
        optimizer.consolidate_state_dict()
        return optimizer.state_dict() if self.is_global_zero else {}

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    def setup(self, trainer: Any) -> None:
        if self.world_size == 1 and len(self.parallel_devices) > 1:
            count = len(self.parallel_devices)
            warnings.warn(
                f"One process uses one of the {count} devices. Start it with `horovodrun -np {count}`.", stacklevel=2
            )
        if self._layer_sync:
            self._batch_norm_sync.apply(self.model)
        super().setup(trainer)
        hvd.broadcast_parameters([*self.model.named_parameters(), *self.model.named_buffers()], root_rank=0)

    def teardown(self) -> None:
        self._batch_norm_sync.revert(self.model)
        super().teardown()

    def on_validation_start(self) -> None:
        """Copy rank 0's buffers, such as running statistics, so that all validate the model that it will save."""
        hvd.broadcast_parameters(self.model.named_buffers(), root_rank=0)

    on_train_end = on_validation_start

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Keep a pass local. Lightning calls this for each pass that only accumulates, in a group of any size."""
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                if isinstance(optimizer, _DistributedOptimizer):
                    stack.callback(optimizer.set_backward_passes_per_step, optimizer.backward_passes_per_step)
                    optimizer.set_backward_passes_per_step(sys.maxsize)
            yield

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if not isinstance(optimizer, _DistributedOptimizer) or getattr(self.precision_plugin, "scaler", None) is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)

        def complete_closure() -> Any:
            loss = closure()
            optimizer.synchronize()  # If the last pass stayed local, only one rank would otherwise see its overflow.
            return loss

        with optimizer.skip_synchronize():
            return super().optimizer_step(optimizer, complete_closure, model, **kwargs)

    def reduce(self, tensor: Any, group: hvd.ProcessSet | None = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        name = "sum" if reduce_op is None else getattr(reduce_op, "name", str(reduce_op)).lower()
        if name not in _OPS:
            raise ArgumentError(f"Cannot reduce over ranks with {reduce_op!r}. Use one of {', '.join(_OPS)}.")
        if _OPS[name] == hvd.Average and not (tensor.is_floating_point() or tensor.is_complex()):
            tensor = tensor.to(torch.get_default_dtype())  # Lightning averages batch sizes, which must not be rounded
        return hvd.allreduce(tensor, name="lightning.reduce", op=_OPS[name], process_set=_ranks(group))

    def all_gather(
        self, tensor: torch.Tensor, group: hvd.ProcessSet | None = None, sync_grads: bool = False
    ) -> torch.Tensor:
        own = (tensor if sync_grads else tensor.detach()).unsqueeze(0)
        gathered = hvd.allgather(own, name="lightning.all_gather", process_set=_ranks(group))
        if gathered.requires_grad:  # Horovod averages the gradient over ranks, where Lightning's strategies sum it
            gathered.register_hook(lambda gradient: gradient * len(gradient))
        return gathered

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return hvd.broadcast_object(obj, src, "lightning.broadcast") if hvd.is_initialized() else obj

    def barrier(self, name: str | None = None) -> None:
        if hvd.is_initialized():
            hvd.barrier()


def _ranks(group: Any) -> hvd.ProcessSet:
    is_world = group is None or group is torch.distributed.group.WORLD
    return hvd.global_process_set if is_world else group


_packages.register(HorovodStrategy, JobEnvironment)
