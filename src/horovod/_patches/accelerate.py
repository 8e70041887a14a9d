"""Making Hugging Face's accelerate, and so its Trainer, train as one job.

[Note: Accelerate]
accelerate chooses how to run in PartialState.__init__. On a machine without a GPU it ignores the launcher's variables,
and any process group, unless it is given cpu=True. Each rank then trains on all rows and believes that it is the main
process. No variable can mend that: ACCELERATE_USE_CPU would take a GPU job off its GPUs, the launcher cannot know which
devices a framework will find, and the group would be Gloo's. So that constructor is wrapped, once accelerate is
imported. The wrapper makes the default group, which accelerate keeps, and passes cpu=True if there is no other device.

A script that has a DistributedOptimizer divides the rows and averages the gradients itself, and accelerate must not do
either again. So a state that is made after such an optimizer is kept to one process, and such an optimizer is refused
after a state that has several.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from horovod import _logging
from horovod._core import is_initialized, parents_placement, session
from horovod._errors import ArgumentError
from horovod._import_hooks import after_import
from horovod._patches.other_trainers import checkpoint_folder, divides_rows, is_own_job, job_size
from horovod._patches.wrapping import wrap
from horovod._settings import SWITCH, read_variable
from horovod._variables import ACCELERATE
from horovod.common.util import env
from horovod.torch._backend import IS_SUPPORTED, NAME, init_process_group
from horovod.torch._checks import has_made_distributed_optimizer
from horovod.torch._optimizer import inner_optimizers
from horovod.torch.optimizer import _DistributedOptimizer, checks_before_wrapping

_log = logging.getLogger(__name__)

# With these variables, accelerate finds no launcher on any device.
_ALONE = {"LOCAL_RANK": "-1", "PMI_SIZE": "1"}


def register() -> None:
    if _is_enabled():
        after_import("accelerate", _adapt)


def _adapt() -> None:
    import accelerate

    # A script's own module may have this name.
    if not (hasattr(accelerate, "PartialState") and hasattr(accelerate, "Accelerator")):
        return
    wrap(accelerate.PartialState, "__init__", _initialize_state)
    wrap(accelerate.Accelerator, "__init__", _initialize_accelerator)
    wrap(accelerate.Accelerator, "prepare_data_loader", _prepare_loader)
    wrap(accelerate.Accelerator, "prepare_optimizer", _prepare_optimizer)
    checks_before_wrapping.append(lambda *_: _refuse_if_sharding(accelerate.PartialState))


def _is_enabled() -> bool:
    return read_variable(ACCELERATE, SWITCH) is not False


def _initialize_state(original: Any, state: Any, cpu: bool = False, **options: Any) -> None:
    # All instances share one dict, and only the first call fills it. TrainingArguments empties it again.
    if state._shared_state:
        original(state, cpu, **options)
    elif has_made_distributed_optimizer() and is_own_job():
        with env(**_ALONE):
            original(state, cpu, **options)
    elif _is_enabled() and is_own_job() and not _has_own_runtime():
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


def _initialize_accelerator(original: Any, *arguments: Any, **options: Any) -> None:
    """Each Trainer makes one. It cannot be patched earlier, since its module is what imports accelerate."""
    if checkpoint_folder() and _is_enabled() and hasattr(sys.modules.get("transformers.trainer"), "Trainer"):
        from horovod._patches import transformers_train

        transformers_train.install()
    original(*arguments, **options)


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
    # A survivor can write a checkpoint only if its wait for a lost rank ends, and NCCL's own does not.
    needs_group = cpu or not has_variables or checkpoint_folder() is not None
    if backend == NAME or (IS_SUPPORTED and needs_group):  # Otherwise accelerate makes a Gloo group.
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


def _refuse_if_sharding(state_class: Any) -> None:
    if state_class._shared_state.get("num_processes", 1) > 1:
        raise ArgumentError(
            "accelerate already divides the rows and averages the gradients in this job, and a script with a "
            "DistributedOptimizer does both itself, so rows would be lost. Make the DistributedOptimizer before the "
            "first Accelerator, TrainingArguments or PartialState, which keeps accelerate to one process. On the CPU, "
            f"{ACCELERATE}=0 does that too. To leave the work to accelerate, use the plain optimizer."
        )


def _prepare_optimizer(original: Any, accelerator: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
    is_reduced = any(isinstance(layer, _DistributedOptimizer) for layer in (optimizer, *inner_optimizers(optimizer)))
    if accelerator.num_processes == 1 and not is_reduced and _is_enabled():
        _refuse_to_train_alone()
    return original(accelerator, optimizer, *arguments, **options)


def _refuse_to_train_alone() -> None:
    if (parent := parents_placement()) is not None:
        if parent.size > 1:
            _warn(f"rank {parent.rank} started this process, so accelerate runs it alone, on all rows.")
        return
    if (size := job_size()) == 1:
        return
    if has_made_distributed_optimizer():
        fix = "This script has a DistributedOptimizer, so wrap this optimizer too, before accelerate gets it."
    else:
        fix = (
            "Call horovod.torch.init_process_group() on every rank, before the first TrainingArguments, Accelerator or "
            "PartialState is made."
        )
    raise ArgumentError(
        f"accelerate runs as a single process in a job of {size} ranks, so every rank would train alone and save to "
        f"the same folder. {fix} If the ranks are meant to work apart, set {ACCELERATE}=0."
    )


def _prepare_loader(original: Any, accelerator: Any, data_loader: Any, *arguments: Any, **options: Any) -> Any:
    prepared = original(accelerator, data_loader, *arguments, **options)
    is_split = prepared is not data_loader and accelerator.num_processes > 1
    sampler = getattr(getattr(data_loader, "batch_sampler", None), "sampler", getattr(data_loader, "sampler", None))
    if is_split and divides_rows(sampler) and _is_enabled() and is_own_job():
        raise ArgumentError(
            f"accelerate would shard a DataLoader whose {type(sampler).__name__} has sharded it already, so some "
            "rows would never be seen. Remove the sampler, or do not pass this loader to accelerate."
        )
    return prepared


@functools.cache
def _warn(message: str) -> None:
    """Log each message once. A Trainer prepares its optimizer in each call of train()."""
    _logging.configure()
    _log.warning("%s", message)
