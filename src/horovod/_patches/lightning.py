"""Making Lightning's Trainer and Fabric train as one job when the script does not name HorovodStrategy.

[Note: Lightning's own strategies]
Lightning takes the size of a job from `devices` and `num_nodes`, and not from the launcher. By default each rank would
train alone on all rows, and DDP would look for a device that is not in its list. So both constructors are wrapped. The
wrapper fills in those two arguments, for which Lightning chooses DDP, and passes the job as the cluster environment.
It then checks the strategy that Lightning has made, and refuses one that does not have the job's ranks.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterable
from typing import Any

from horovod._core import session
from horovod._errors import ArgumentError
from horovod._import_hooks import after_import
from horovod._patches.lightning_plugins import BatchNormSync, JobEnvironment
from horovod._patches.other_trainers import checkpoint_folder, divides_rows, is_own_job, job_size
from horovod._patches.wrapping import wrap
from horovod._settings import SWITCH, read_variable
from horovod._variables import LIGHTNING
from horovod.torch._backend import IS_SUPPORTED, init_process_group
from horovod.torch._checks import has_made_distributed_optimizer
from horovod.torch.optimizer import checks_before_wrapping

_APART = f"If a rank is meant to work alone, pass strategy=SingleDeviceStrategy(device), or set {LIGHTNING}=0."
_has_chosen_ddp = False  # The script left the strategy to Lightning, which without the wrapper would not have sharded.


def register() -> None:
    if read_variable(LIGHTNING, SWITCH) is False:
        return
    for name in ("lightning.pytorch", "pytorch_lightning"):
        after_import(name, functools.partial(_wrap_constructor, name, "Trainer"))
    for name in ("lightning.fabric", "lightning_fabric"):
        after_import(name, functools.partial(_wrap_constructor, name, "Fabric"))
        after_import(name, functools.partial(_wrap_sampler, name))
    checks_before_wrapping.append(lambda *_: _refuse_sharding_twice() if _has_chosen_ddp else None)


def _wrap_constructor(package_name: str, class_name: str) -> None:
    package = sys.modules[package_name]
    if (trainer_class := getattr(package, class_name, None)) is None:  # A script's own module may have this name.
        return

    def initialize(original: Any, trainer: Any, *arguments: Any, **options: Any) -> None:
        if class_name == "Trainer" and checkpoint_folder() and read_variable(LIGHTNING, SWITCH) is not False:
            from horovod._patches import lightning_fit

            lightning_fit.install(package_name)
        if read_variable(LIGHTNING, SWITCH) is False or not is_own_job() or _has_chosen_its_ranks(package, options):
            original(trainer, *arguments, **options)
        elif _has_own_environment(package, options):
            original(trainer, *arguments, **options)
            _check_size(trainer.strategy)
        else:
            original(trainer, *arguments, **_for_this_job(package, options))
            _check_devices(trainer.strategy)
            _make_group(trainer.strategy)

    wrap(trainer_class, "__init__", initialize)


def _plugins(options: dict[str, Any]) -> list[Any]:
    plugins = options.get("plugins") or []
    return list(plugins) if isinstance(plugins, Iterable) else [plugins]


def _has_own_environment(package: Any, options: dict[str, Any]) -> bool:
    given = [*_plugins(options), getattr(options.get("strategy"), "cluster_environment", None)]
    return any(isinstance(plugin, package.plugins.ClusterEnvironment) for plugin in given)


def _has_chosen_its_ranks(package: Any, options: dict[str, Any]) -> bool:
    """Whether the script asks for HorovodStrategy, or states that this process is to work alone."""
    strategy = options.get("strategy", "auto")
    if isinstance(strategy, package.strategies.SingleDeviceStrategy):
        return True
    if not isinstance(strategy, str):
        return isinstance(getattr(strategy, "cluster_environment", None), JobEnvironment)
    if strategy.lower() == "auto":
        return options.get("devices") == 1 and _has_own_environment(package, options)
    return strategy.lower() == "horovod" or strategy.lower().startswith("single_")


def _for_this_job(package: Any, options: dict[str, Any]) -> dict[str, Any]:
    global _has_chosen_ddp
    plugins = [*_plugins(options), JobEnvironment()]
    package.plugins.ClusterEnvironment.register(JobEnvironment)
    placement = session.current().placement
    if not session.current().membership.is_homogeneous:
        raise ArgumentError(
            "Lightning's own strategies need the same number of ranks on every host. Start the job that way, or pass "
            "strategy=HorovodStrategy(), from horovod.lightning, to a Trainer."
        )
    devices, nodes = options.get("devices", "auto"), options.get("num_nodes", 1)
    if options.get("strategy", "auto") == "auto" and devices in ("auto", 1) and nodes == 1:
        if has_made_distributed_optimizer():
            _refuse_sharding_twice()
        _has_chosen_ddp = True
    changed = {
        "devices": placement.local_size if devices == "auto" else devices,
        "num_nodes": placement.size // placement.local_size if nodes == 1 else nodes,
        "plugins": plugins,
    }
    if options.get("sync_batchnorm") and not any(isinstance(plugin, package.plugins.LayerSync) for plugin in plugins):
        package.plugins.LayerSync.register(BatchNormSync)
        changed |= {"sync_batchnorm": False, "plugins": [*plugins, BatchNormSync()]}
    return options | changed


def _refuse_sharding_twice() -> None:
    raise ArgumentError(
        "Lightning's default strategy divides the rows and averages the gradients in this job, and a script with a "
        "DistributedOptimizer does both itself, so rows would be lost. Give every Trainer strategy=HorovodStrategy(), "
        f"from horovod.lightning, with use_distributed_sampler=False if the script divides the rows. {_APART}"
    )


def _check_size(strategy: Any) -> None:
    if (size := getattr(strategy, "world_size", 1)) != job_size():
        raise ArgumentError(
            f"Lightning's strategy, {type(strategy).__name__}, has {size} of the job's {job_size()} ranks. Leave out "
            f"`devices`, `num_nodes` and any cluster environment, so that they are taken from the job. {_APART}"
        )


def _check_devices(strategy: Any) -> None:
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise ArgumentError(
            "This Lightning strategy starts processes of its own, and the launcher has started one for each rank "
            'already. Pass strategy="ddp".'
        )
    _check_size(strategy)
    placement = session.current().placement
    wanted = placement.local_size, placement.size // placement.local_size
    given = len(strategy.parallel_devices), strategy.num_nodes
    if given != wanted:
        raise ArgumentError(
            f"Lightning's strategy has devices={given[0]} and num_nodes={given[1]}, and the job needs "
            f"devices={wanted[0]} and num_nodes={wanted[1]}. Leave both out, so that they are taken from the job."
        )


def _make_group(strategy: Any) -> None:
    """Lightning keeps a default group that exists. On a GPU it makes its own, if it has an address for that."""
    needs_group = strategy.root_device.type == "cpu" or not strategy.cluster_environment.main_port
    # A survivor can write a checkpoint only if its wait for a lost rank ends, and NCCL's own does not.
    needs_group |= checkpoint_folder() is not None and type(strategy).__name__ == "DDPStrategy"
    if IS_SUPPORTED and needs_group and getattr(strategy, "process_group_backend", None) is None:
        init_process_group()


def _wrap_sampler(package_name: str) -> None:
    """Lightning shards every sampler that is no DistributedSampler by putting it inside this class."""
    if hasattr(sys.modules[package_name], "Fabric"):
        module = importlib.import_module(f"{package_name}.utilities.distributed")
        wrap(module.DistributedSamplerWrapper, "__init__", _initialize_sampler)


def _initialize_sampler(original: Any, wrapper: Any, sampler: Any, *arguments: Any, **options: Any) -> None:
    original(wrapper, sampler, *arguments, **options)
    if wrapper.num_replicas > 1 and divides_rows(sampler):
        raise ArgumentError(
            f"Lightning would shard a DataLoader whose {type(sampler).__name__} has sharded it already, so some "
            "rows would never be seen. Pass use_distributed_sampler=False, or remove the sampler."
        )
