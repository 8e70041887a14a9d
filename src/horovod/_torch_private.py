"""Every private PyTorch name that Roundel uses. Each has a test in tests/test_torch_private.py."""

from __future__ import annotations

import datetime
import functools
import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree

copy_each: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], object] = torch._foreach_copy_  # type: ignore[assignment]
current_graph_task: Callable[[], int] = torch._C._current_graph_task_id
current_autograd_node: Callable[[], Any] = torch._C._current_autograd_node
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
use_count_of: Callable[[torch.Tensor], int] = operator.methodcaller("_use_count")
uncoalesced_values: Callable[[torch.Tensor], torch.Tensor] = operator.methodcaller("_values")
map_leaves: Callable[[Callable[[Any], Any], Any], Any] = _pytree.tree_map
# GradScaler's kernel: (tensors, flag, factor). It sets the flag if a value was not finite, and multiplies in place.
check_and_multiply: Callable[..., None] = torch._amp_foreach_non_finite_check_and_unscale_
# True in backward(). False in torch.autograd.grad() and in backward(inputs=...).
is_accumulating_everywhere: Callable[[], bool] = torch.autograd._is_checkpoint_valid
# A context in which a tensor subclass, such as a lazy parameter, behaves as a plain tensor.
without_subclass_overrides: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
BatchNorm = torch.nn.modules.batchnorm._BatchNorm

# The method with which a BatchNorm's forward() checks its input.
BATCH_NORM_CHECK = "_check_input_dim"
# GradScaler.step reads this attribute of an optimizer before it looks at a gradient.
SCALER_PROBE = "_step_supports_amp_scaling"
# An optimizer class whose `step` lacks this mark gets its step hooks attached a second time.
STEP_IS_HOOKED = "hooked"
# The innermost Python function of a thread that waits in backward() while autograd's own threads work.
BACKWARD_FUNCTION = "_engine_run_backward"
# An optimizer keeps its hooks in attributes whose names end like this.
HOOKS_SUFFIX = "_hooks"


def norms_of(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Each tensor's 2-norm, computed in `dtype`, with a few kernels for the whole list."""
    return torch._foreach_norm(list(tensors), 2, dtype)


def matcher_of(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A function that tells in one call whether its arguments are tensors like these, in all but values and address.

    It compares types, dtypes, devices, layouts, sizes, strides, lazy signs and `requires_grad`, and holds no tensor.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def current_stream_handle(device_index: int) -> int:
    """Identifies the current CUDA stream in a small part of the time that torch.cuda.current_stream() takes."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def flat_allgather(group: Any) -> tuple[Callable[..., Any], Any]:
    """A back end's allgather into one tensor, which copies nothing, and its options."""
    return group._allgather_base, torch._C._distributed_c10d.AllgatherOptions()


def flat_reducescatter(group: Any) -> Callable[..., Any]:
    """A back end's reduce-scatter from one tensor, which copies nothing."""
    return group._reduce_scatter_base


def abort_of(group: Any) -> Callable[[], None]:
    """ProcessGroupNCCL's abort(), which was called _shutdown() before PyTorch 2.6."""
    return getattr(group, "abort", None) or group._shutdown


def is_in_compiled_autograd() -> bool:
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False)


def checkpoint_state_initializer() -> Callable[[torch.optim.Optimizer], None] | None:
    """If torch.distributed.checkpoint is a caller of this function, its way to give a fresh optimizer its state."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            return frame.f_globals["_init_optim_state"]
    return None


def run_post_hook_first(optimizer: torch.optim.Optimizer, handle: Any) -> None:
    """Move a hook from register_step_post_hook() ahead of the optimizer's others."""
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]


def forget_hooks(tensor: torch.Tensor) -> None:
    """After swap_tensors(), a tensor still lists its old hooks. They never run, and neither do any added to them."""
    tensor._post_accumulate_grad_hooks = tensor._backward_hooks = None  # type: ignore[assignment]


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have autograd call `callback` when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: datetime.timedelta) -> Any:
    """A Gloo group that listens on `address`. The public constructor picks one by host name."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    options._threads = 4
    return gloo(store, rank, size, options)


def grouped_for_foreach(*lists: Sequence[torch.Tensor]) -> list[tuple[list[torch.Tensor], ...]]:
    """Split parallel lists into groups in which each list has one device, dtype and layout.

    On CUDA, a foreach operation on a mixed list falls back to one kernel for each tensor.
    """
    groups: dict[object, list[tuple[torch.Tensor, ...]]] = {}
    for row in zip(*lists, strict=True):
        groups.setdefault(tuple((each.device, each.dtype, each.layout) for each in row), []).append(row)
    return [tuple(map(list, zip(*rows, strict=True))) for rows in groups.values()]


def foreach_copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for some_targets, some_sources in grouped_for_foreach(targets, sources):
        torch._foreach_copy_(some_targets, some_sources)


def foreach_add(targets: Sequence[torch.Tensor], terms: Sequence[torch.Tensor], alpha: int = 1) -> None:
    for some_targets, some_terms in grouped_for_foreach(targets, terms):
        torch._foreach_add_(some_targets, some_terms, alpha=alpha)


def foreach_multiply(targets: Sequence[torch.Tensor], factor: float) -> None:
    for (some_targets,) in grouped_for_foreach(targets):
        torch._foreach_mul_(some_targets, factor)


def foreach_clone(tensors: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype] | None = None) -> list[torch.Tensor]:
    """Return copies of tensors that do not require gradients, converted to `dtypes` if those are given."""
    copies = [
        each.to(dtype, copy=True) if each.is_sparse else torch.empty_like(each, dtype=dtype)
        for each, dtype in zip(tensors, dtypes or [each.dtype for each in tensors], strict=True)
    ]
    foreach_copy([each for each in copies if not each.is_sparse], [each for each in tensors if not each.is_sparse])
    return copies


def foreach_non_finite(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return a boolean scalar for each device and dtype, which is true if a dense tensor there has an inf or a NaN."""
    groups = grouped_for_foreach([each for each in tensors if each.numel()])
    return [~torch.stack(torch._foreach_norm(group, torch.inf)).isfinite().all() for (group,) in groups]


# The rest serves the torch.distributed back end.

_c10d: Any = torch._C._distributed_c10d
PREMUL_SUM = int(_c10d.ReduceOp.RedOpType.PREMUL_SUM)


def factor_of(op: Any) -> float:
    """The factor of a PREMUL_SUM, which is a number or a tensor of one element."""
    return float(op.__getstate__()[1])


def unwrap_collective_result(tensor: Any) -> Any:
    """A functional collective returns a wrapper, which holds no memory of its own and waits when it is first used."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def is_in_blocking_send_or_recv(depth: int) -> bool:
    """Whether dist.send() or dist.recv() made the call that is `depth` frames up. They pass no option that says so."""
    frame = sys._getframe(depth).f_back
    return (
        frame is not None
        and frame.f_code.co_name in ("send", "recv")
        and frame.f_code.co_filename == dist.distributed_c10d.__file__
    )


class WorkAliases:
    """The private names under which PyTorch calls a Work's methods."""

    def _source_rank(self: Any) -> int:
        return self.source_rank()


class BackendAliases:
    """The private names under which PyTorch calls a process group's methods."""

    def _allgather_base(self: Any, *arguments: Any) -> Any:
        return self.all_gather_single(*arguments)

    def _reduce_scatter_base(self: Any, *arguments: Any) -> Any:
        return self.reduce_scatter_single(*arguments)

    def _start_coalescing(self: Any, *arguments: Any) -> None:
        self.start_coalescing(*arguments)

    def _end_coalescing(self: Any, *arguments: Any) -> Any:
        return self.end_coalescing(*arguments)


def _has_python_backends() -> bool:
    """Whether a Backend can be written in Python. Where it cannot, the class has no constructor."""
    try:
        type(_c10d.Backend)("Probe", (_c10d.Backend,), {})(0, 1)
    except TypeError:
        return False
    return True


HAS_PYTHON_BACKENDS = _has_python_backends()
# The optional features of a Backend, such as splitting. The roundel back end has none of them.
_NO_ABILITIES = {name: False for name in dir(_c10d.Backend) if name.startswith("supports_")}


class _GroupThatIsItsOwnBackend(dist.ProcessGroup):
    """Stands in for the Backend that keeps a group's name, and that PyTorch asks for optional features."""

    _name = ""

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    group_name: Any = property(getGroupName)

    def _get_backend(self, device: torch.device) -> Any:
        return self


PythonProcessGroup: Any = dist.ProcessGroup if HAS_PYTHON_BACKENDS else _GroupThatIsItsOwnBackend


@functools.cache
def _python_backend(methods: type) -> Any:
    # The abilities are properties that ask the subclass, and so call themselves without end unless it has an answer.
    return type(_c10d.Backend)("Backend", (methods, _c10d.Backend), dict(_NO_ABILITIES))


def add_python_backend(group: Any, methods: type, devices: Sequence[str]) -> Any:
    """Give a PythonProcessGroup one back end with these methods for all devices, and return it.

    Where PyTorch has no Python back ends, this only lists the devices, and returns None.
    """
    backend = _python_backend(methods)(group.rank(), group.size()) if HAS_PYTHON_BACKENDS else None
    kind = dist.ProcessGroup.BackendType.CUSTOM
    for device in devices:
        group._register_backend(torch.device(device), kind, backend)
    group._set_default_backend(kind)
    if backend is None:
        vars(group).update(_NO_ABILITIES)
    return backend
