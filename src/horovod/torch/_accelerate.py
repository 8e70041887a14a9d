"""Making Hugging Face's accelerate, and so its Trainer, train as one job.

[Note: Accelerate]
accelerate chooses how to run in PartialState.__init__. On a machine without a GPU it ignores the launcher's variables,
and any process group, unless it is given cpu=True. Each rank then trains on all rows and believes that it is the main
process. No variable can mend that: ACCELERATE_USE_CPU would take a GPU job off its GPUs, the launcher cannot know which
devices a framework will find, and the group would be Gloo's. So that constructor is wrapped, once accelerate is
imported. The wrapper makes the default group, which accelerate keeps, and passes cpu=True if there is no other device.
"""

from __future__ import annotations

import functools
import logging
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from horovod import _logging
from horovod._core import HOROVODRUN, detect, is_initialized, parents_placement, session
from horovod._errors import ArgumentError
from horovod._import_hooks import after_import
from horovod._settings import SWITCH, read_variable
from horovod.common.util import env
from horovod.torch._backend import IS_SUPPORTED, NAME, init_process_group
from horovod.torch._evaluation import UnpaddedSampler
from horovod.torch._optimizer import has_made_distributed_optimizer
from horovod.torch.elastic import ElasticSampler

_log = logging.getLogger(__name__)

_SWITCH = "ROUNDEL_ACCELERATE"
_JOIN_FIRST = (
    "Call horovod.torch.init_process_group() on every rank, before the first TrainingArguments, Accelerator or "
    f"PartialState is made. If the ranks are meant to work apart, set {_SWITCH}=0."
)


def register() -> None:
    after_import("accelerate", _adapt)


def _adapt() -> None:
    import accelerate

    # A script's own module may have this name.
    if not (hasattr(accelerate, "PartialState") and hasattr(accelerate, "Accelerator")):
        return
    _wrap_state(accelerate.PartialState)
    _wrap_prepare(accelerate.Accelerator)
    if accelerate.PartialState._shared_state and _is_enabled():
        _warn_if_alone(accelerate.PartialState())


def _is_enabled() -> bool:
    return read_variable(_SWITCH, SWITCH) is not False


def _wrap_state(state_class: Any) -> None:
    original = state_class.__init__

    @functools.wraps(original)
    def initialize(state: Any, cpu: bool = False, **options: Any) -> None:
        # All instances share one dict, and only the first call fills it. TrainingArguments empties it again.
        if state_class._shared_state or not _is_enabled():
            original(state, cpu, **options)
            return
        if _is_own_job() and not _has_own_runtime():
            cpu = cpu or state.default_device.type == "cpu"
            _make_group(cpu, options)
            with env(**_variables()):
                original(state, cpu, **options)
            if dist.is_initialized() and dist.get_backend() == NAME:
                state.backend = NAME
            if state.device.type == "cpu":  # accelerate says "cpu:0", which torch.load refuses as a map_location.
                state.device = torch.device("cpu")
        else:
            original(state, cpu, **options)
        _warn_if_alone(state)

    state_class.__init__ = initialize


def _is_own_job() -> bool:
    """Whether Roundel runs several ranks here. Under another launcher, an import of horovod does not prove that."""
    if parents_placement() is not None:  # The rank is taken.
        return False
    has_our_group = dist.is_initialized() and dist.get_backend() == NAME
    if is_initialized():
        # A script that has made a DistributedOptimizer divides the rows and averages the gradients itself.
        return session.current().placement.size > 1 and (has_our_group or not has_made_distributed_optimizer())
    if has_our_group:
        return dist.get_world_size() > 1
    launcher, size = _launch()
    return launcher == HOROVODRUN and size > 1


def _launch() -> tuple[str, int]:
    try:
        launch = detect()
    except ArgumentError:  # Incomplete variables are for hvd.init() to refuse, and this script may never call it.
        launch = None
    return (launch.launcher, launch.size) if launch else ("", 1)


def _has_own_runtime() -> bool:
    """XLA and DeepSpeed connect the ranks themselves, and cpu=True would turn DeepSpeed off."""
    from accelerate.utils import is_torch_xla_available

    return is_torch_xla_available() or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def _make_group(cpu: bool, options: dict[str, Any]) -> None:
    """Make the default group, unless it exists or is accelerate's to make. This takes our name out of `options`."""
    backend = options.get("backend")
    if backend == NAME:
        del options["backend"]
    if dist.is_initialized() or backend not in (None, NAME):
        return
    # On a GPU, accelerate needs no help if the launcher has set torchrun's variables.
    has_variables = "MASTER_ADDR" in os.environ and _variables().items() <= os.environ.items()
    if backend == NAME or (IS_SUPPORTED and (cpu or not has_variables)):  # Otherwise accelerate makes a Gloo group.
        init_process_group()
        if (timeout := options.get("timeout")) is not None:
            group: Any = dist.group.WORLD
            group.set_timeout(timeout)


def _variables() -> dict[str, str]:
    """Return torchrun's variables for this job. accelerate reads them, and mpirun and srun do not set them."""
    variables = session.current().placement.to_torchrun_environment() if is_initialized() else {}
    if not dist.is_initialized():
        return variables
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    # accelerate wants an address on several hosts, though it has no use for one when the group exists.
    defaults = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "localhost"}
    return {name: os.environ.get(name) or value for name, value in defaults.items()} | variables


def _warn_if_alone(state: Any) -> None:
    if state.num_processes > 1:
        return
    size = session.current().placement.size if is_initialized() else _launch()[1]
    if dist.is_initialized():
        size = max(size, dist.get_world_size())
    if (parent := parents_placement()) is not None and parent.size > 1:
        _warn(f"rank {parent.rank} started this process, so accelerate runs it alone, on all rows.")
    elif size > 1:
        _warn(
            f"accelerate runs as a single process in a job of {size} ranks, so every rank will train on all rows and "
            f"save to the same folder. {_JOIN_FIRST}"
        )


def _wrap_prepare(accelerator_class: Any) -> None:
    original = accelerator_class.prepare_data_loader

    @functools.wraps(original)
    def prepare_data_loader(accelerator: Any, data_loader: Any, *arguments: Any, **options: Any) -> Any:
        prepared = original(accelerator, data_loader, *arguments, **options)
        is_split = prepared is not data_loader and accelerator.num_processes > 1
        if is_split and (sampler := _sharding_sampler(data_loader)) is not None and _is_enabled() and _is_own_job():
            _warn(
                f"accelerate shards a DataLoader whose {type(sampler).__name__} has sharded it already, so some rows "
                "will never be seen. Remove the sampler, or do not pass this loader to accelerate."
            )
        return prepared

    accelerator_class.prepare_data_loader = prepare_data_loader


def _sharding_sampler(loader: Any) -> object | None:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    is_sharding = isinstance(sampler, DistributedSampler | ElasticSampler | UnpaddedSampler)
    return sampler if is_sharding and getattr(sampler, "num_replicas", None) != 1 else None


@functools.cache
def _warn(message: str) -> None:
    """Log each message once. A Trainer makes its state and its loaders many times."""
    _logging.configure()
    _log.warning("%s", message)
