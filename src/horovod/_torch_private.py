"""Every private PyTorch name that Roundel uses. Each has a test in tests/test_torch_private.py."""

from __future__ import annotations

import datetime
import functools
import json
import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
map_leaves: Callable[..., Any] = _pytree.tree_map  # (function, *trees), where all trees have one structure
leaves_of: Callable[[Any], list[Any]] = _pytree.tree_leaves
is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
# GradScaler's kernel: (tensors, flag, factor). It sets the flag if a value was not finite, and multiplies in place.
check_and_multiply: Callable[..., None] = torch._amp_foreach_non_finite_check_and_unscale_
# True in backward(). False in torch.autograd.grad() and in backward(inputs=...).
is_accumulating_everywhere: Callable[[], bool] = torch.autograd._is_checkpoint_valid
# A context in which a tensor subclass, such as a lazy parameter, behaves as a plain tensor.
without_subclass_overrides: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
# What torch.cuda.Event and torch.cuda.is_current_stream_capturing() wrap. They save a tenth of a launch's host time.
CudaEvent: Any = getattr(torch._C, "_CudaEventBase", None)
is_stream_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
# Identifies a GPU's current stream in a small part of the time that torch.cuda.current_stream() takes.
current_stream_handle: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# The numbers from which torch.cuda.current_stream() builds its result.
current_stream_data: Any = getattr(torch._C, "_cuda_getCurrentStream", None)
BatchNorm = torch.nn.modules.batchnorm._BatchNorm

# The method with which a BatchNorm's forward() checks its input.
BATCH_NORM_CHECK = "_check_input_dim"
# An optimizer class whose `step` lacks this mark gets its step hooks attached a second time.
STEP_IS_HOOKED = "hooked"
# The innermost Python function of a thread that waits in backward() while autograd's own threads work.
BACKWARD_FUNCTION = "_engine_run_backward"
# The module and the name of the function that a pickle calls to load a tensor's memory, which torch.save() has written.
STORAGE_LOADER = "torch.storage", "_load_from_bytes"


def norms_of(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Each tensor's 2-norm, computed in `dtype`, with a few kernels for the whole list."""
    return torch._foreach_norm(list(tensors), 2, dtype)


def matcher_of(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A function that tells in one call whether its arguments are tensors like these, in all but values and address.

    It compares types, dtypes, devices, layouts, sizes, strides, lazy signs and `requires_grad`, and holds no tensor.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_cuda_context(device_index: int) -> bool:
    """Whether this process has used that GPU."""
    return torch._C._cuda_hasPrimaryContext(device_index)  # type: ignore[attr-defined]


def flat_allgather(group: Any) -> tuple[Callable[..., Any], Any]:
    """A back end's allgather into one tensor, which copies nothing, and its options."""
    return group._allgather_base, torch._C._distributed_c10d.AllgatherOptions()


def flat_reducescatter(group: Any) -> Callable[..., Any]:
    """A back end's reduce-scatter from one tensor, which copies nothing."""
    return group._reduce_scatter_base


def set_timeout_in(options: Any, timeout: datetime.timedelta) -> None:
    """Set the timeout in the options of a back end's constructor."""
    options._timeout = timeout


def abort_of(group: Any) -> Callable[[], None]:
    """ProcessGroupNCCL's abort(), which was called _shutdown() before PyTorch 2.6."""
    return getattr(group, "abort", None) or group._shutdown


def is_in_compiled_autograd() -> bool:
    """PyTorch 2.4 says only whether it is enabled, which it is just around the passes that it compiles."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    if module is None:
        return False
    return bool(getattr(module, "in_compiled_autograd_region", getattr(module, "compiled_autograd_enabled", False)))


def never_trace(*classes: type) -> None:
    """Keep torch.compile out of these classes' methods, and out of all that they call, at no cost for each call.

    It would otherwise trace a method that C++ calls while a compiled function is running, as DDP's does.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # Before PyTorch 2.7 there is no back end that needs it.
        return
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in (member for kind in classes for member in vars(kind).values()):
        if hasattr(method, "__code__"):
            frames.set_code_exec_strategy(method.__code__, strategy)


def checkpoint_state_initializer() -> Callable[[torch.optim.Optimizer], None] | None:
    """If torch.distributed.checkpoint is a caller of this function, its way to give a fresh optimizer its state."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            return frame.f_globals["_init_optim_state"]
    return None


def before_checkpoint_calls(callback: Callable[[str, dict[str, Any]], None]) -> None:
    """Give `callback` the name and the keywords of each call of torch.distributed.checkpoint, before that call runs.

    Every such call asks one function for its log entry, so this also covers a `save` that was imported earlier.
    """
    logger: Any = sys.modules["torch.distributed.checkpoint.logger"]
    original = logger._get_msg_dict

    def log_entry(name: str, /, *args: Any, **kwargs: Any) -> Any:
        callback(name, kwargs)
        return original(name, *args, **kwargs)

    logger._get_msg_dict = log_entry


def run_post_hook_first(optimizer: torch.optim.Optimizer, handle: Any) -> None:
    """Move a hook from register_step_post_hook() ahead of the optimizer's others."""
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]


def forget_hooks(tensor: torch.Tensor) -> None:
    """After swap_tensors(), a tensor still lists its old hooks. They never run, and neither do any added to them."""
    tensor._post_accumulate_grad_hooks = tensor._backward_hooks = None  # type: ignore[assignment]


def is_stepped_once_per_epoch(scheduler: Any) -> bool:
    """Whether a scheduler has reached its `last_epoch` by that many calls of step() with no argument."""
    return bool(getattr(scheduler, "_step_count", None) == scheduler.last_epoch + 1)


def buffers_outside_state_dict(model: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The buffers that were registered with persistent=False, by their full names."""
    return {
        f"{prefix}.{name}".removeprefix("."): module._buffers[name]
        for prefix, module in model.named_modules()
        for name in sorted(getattr(module, "_non_persistent_buffers_set", ()))
        if name in module._buffers
    }


def gradient_hooks_of(tensor: Any) -> list[tuple[dict[int, Any], bool]]:
    """Return the tensor's own dicts of hooks, each with whether its hooks run after autograd has added to `.grad`."""
    both = (tensor._backward_hooks, False), (tensor._post_accumulate_grad_hooks, True)
    return [pair for pair in both if pair[0]]


def before_clipping(hook: Callable[[Sequence[torch.Tensor]], None]) -> None:
    """Give `hook` the tensors that each clipping function in torch.nn.utils gets, however it was imported."""
    module: Any = torch.nn.utils.clip_grad
    group = module._group_tensors_by_device_and_dtype

    def hook_and_group(lists: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            hook(lists[0])
        return group(lists, *args, **kwargs)

    module._group_tensors_by_device_and_dtype = hook_and_group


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
        groups.setdefault(tuple((tensor.device, tensor.dtype, tensor.layout) for tensor in row), []).append(row)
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
        tensor.to(dtype, copy=True) if tensor.is_sparse else torch.empty_like(tensor, dtype=dtype)
        for tensor, dtype in zip(tensors, dtypes or [tensor.dtype for tensor in tensors], strict=True)
    ]
    foreach_copy(
        [copy for copy in copies if not copy.is_sparse], [tensor for tensor in tensors if not tensor.is_sparse]
    )
    return copies


def foreach_non_finite(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return a boolean scalar for each device and dtype, which is true if a dense tensor there has an inf or a NaN."""
    groups = grouped_for_foreach([tensor for tensor in tensors if tensor.numel()])
    return [~torch.stack(torch._foreach_norm(group, torch.inf)).isfinite().all() for (group,) in groups]


# These serve to watch a torch.distributed script.

LoaderIterator: Any = torch.utils.data.dataloader._BaseDataLoaderIter
FSDP_PARAMETERS = "torch.distributed.fsdp._fully_shard._fsdp_param"  # the module, since PyTorch 2.6


def on_group_changes(
    meeting: Callable[[str, int, int], None], made: Callable[[Any, bool], None], destroyed: Callable[[str | None], None]
) -> None:
    """Have PyTorch call these functions.

    `meeting` gets the URL, rank and size with which init_process_group() is about to wait for the other ranks. `made`
    gets each new group and whether it is the default one. `destroyed` gets a group's name, or None for all.
    """

    def call_first(name: str, callback: Callable[..., None]) -> None:
        original = getattr(dist.distributed_c10d, name)

        def call_both(*args: Any, **kwargs: Any) -> Any:
            callback(*args)
            return original(*args, **kwargs)

        setattr(dist.distributed_c10d, name, call_both)

    call_first("rendezvous", meeting)
    call_first("_register_process_group", lambda _, group: made(group, not dist.is_initialized()))
    call_first("_unregister_process_group", destroyed)
    call_first("_unregister_all_process_groups", lambda: destroyed(None))


def hooked_operations() -> dict[str, int]:
    """The number by which a group's hooks know each kind of call. It is empty before PyTorch 2.14."""
    members = _c10d.HookOpName.__members__ if hasattr(_c10d, "HookOpName") else {}
    return {name: member.value for name, member in members.items()}


def store_of(group: Any) -> dist.Store:
    return dist.distributed_c10d._world.pg_map[group][1]


def flight_recorder_calls(most: int) -> list[str]:
    """Describe the latest calls of PyTorch's own groups, as far as this release's Flight Recorder has them."""
    names = ["_dump_fr_trace_json", *["_dump_nccl_trace_json"] * torch.cuda.is_initialized()]
    dumps = [getattr(_c10d, name)() for name in names if dist.is_initialized() and hasattr(_c10d, name)]
    entries = [entry for dump in dumps for entry in json.loads(dump).get("entries", ())]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    return [
        f"{entry['profiling_name']} number {entry['collective_seq_id']} of group {entry['process_group'][0]}, "
        f"on shapes {entry['input_sizes']}: {'finished' if entry['retired'] else 'unfinished'}"
        for entry in entries[-most:]
    ]


def comm_hooks_of(model: Any) -> list[tuple[Callable[..., Any], Any]]:
    """Each function that a DDP model's register_comm_hook() has been given, with its state."""
    return list(model._comm_hooks)


def detach_reducer(model: Any) -> None:
    """Keep a DDP model's reducer from seeing any further gradient."""
    model._remove_autograd_hooks()


def rebuild_reducer(model: Any, convert_state: Callable[[Any], Any]) -> None:
    """Give a DDP model a reducer for its `process_group` that has seen no pass, with the same options and hooks."""
    hooks, builtin_hook = comm_hooks_of(model), model._get_ddp_logging_data().get("comm_hook", "").rpartition(".")[2]
    parameters, are_sparse = model._build_params_for_reducer()
    model._ddp_init_helper(
        parameters, are_sparse, model._build_debug_param_to_name_mapping(parameters), model.static_graph
    )
    model._has_rebuilt_buckets = model._lazy_init_ran = False
    model.require_forward_param_sync, model._comm_hooks = True, []
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    for hook, state in hooks:
        model.register_comm_hook(convert_state(state), hook)
    if builtin_hook and not hooks:
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.__members__[builtin_hook])
    if model.mixed_precision is not None:
        model.reducer._set_mixed_precision_param_dtype(model.mixed_precision.param_dtype)


def has_used_join(model: Any) -> bool:
    """Whether a DDP model has ever been in a Join."""
    return bool(model._join_config.enable)


def after_fsdp_gathers(callback: Callable[[Any], None]) -> None:
    """Give `callback` FSDP2's record of a parameter, each time that it has gathered that parameter."""
    record: Any = sys.modules[FSDP_PARAMETERS].FSDPParam
    original = record.init_unsharded_param

    @functools.wraps(original)
    def init_unsharded_param(self: Any) -> None:
        original(self)
        if not torch.compiler.is_compiling():
            callback(self)

    record.init_unsharded_param = init_unsharded_param


def parts_of_fsdp_parameter(record: Any) -> tuple[str, torch.Tensor, torch.Tensor, Any, int | None]:
    """Its name, its shard, its gathered tensor, its mesh, and the dimension of that in which shards are replicated."""
    name, info = record._param_fqn or record._module_info.param_name, record.mesh_info
    return name, record.sharded_param, record._unsharded_param, info.mesh, info.replicate_mesh_dim


def fsdp_keeps_gradients(module: Any) -> bool:
    """Whether a module of FSDP2 holds gradients that are not yet in its shards' `.grad`, as without gradient sync."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        if group._partial_reduce_output is not None:
            return True
        for record in group.fsdp_params:
            gathered = getattr(record, "_unsharded_param", None)
            if record.unsharded_accumulated_grad is not None or (gathered is not None and gathered.grad is not None):
                return True
    return False


# The rest serves the torch.distributed back end.

_c10d: Any = torch._C._distributed_c10d
PREMUL_SUM = int(_c10d.ReduceOp.RedOpType.PREMUL_SUM)
FLAT_ALLGATHER, FLAT_REDUCESCATTER = "_allgather_base", "_reduce_scatter_base"  # two methods of a ProcessGroup


class GroupRequest(NamedTuple):
    """What PyTorch knows about the group that it is making, and does not tell a back end's creator in every release."""

    backend_names: dict[str, str]  # by type of device
    plain_group: Any  # the ProcessGroup that it would use, with the script's `device_id` and the back ends made so far
    split_from: Any  # the back end whose communicator all ranks are about to split, or None


def group_request() -> GroupRequest:
    """Call this from a back end's creator."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    names = next(frame for frame in frames if frame.f_code.co_name == "_new_process_group_helper").f_locals
    return GroupRequest(dict(names["backend_config"].get_device_backend_map()), names["pg"], names["split_from"])


def split_color_of(ranks: Sequence[int]) -> int:
    """The number by which NCCL tells a group's members from the other ranks of a split."""
    return dist.distributed_c10d._process_group_color(list(ranks))


def process_groups() -> list[Any]:
    """Every group of torch.distributed that this process is in."""
    return list(dist.distributed_c10d._world.pg_map)


def backends_of(group: Any) -> dict[str, Any]:
    """A plain ProcessGroup's back ends, by type of device."""
    return {device.type: group._get_backend(device) for device in group._device_types}


def add_backend(group: Any, device_type: str, backend: Any) -> None:
    """Give a group one of PyTorch's own back ends. That of a GPU becomes the group's default, as PyTorch has it."""
    kind = dist.Backend.backend_type_map.get(backend.name(), dist.ProcessGroup.BackendType.CUSTOM)
    is_default = device_type != "cpu" or not group._device_types
    group._register_backend(torch.device(device_type), kind, backend)
    if is_default:
        group._set_default_backend(kind)


def copy_names(source: Any, target: Any) -> None:
    """Give a group the name and the description of another."""
    target._set_group_name(source.group_name)
    target._set_group_desc(source.group_desc)


def start_coalescing(group: Any, device: torch.device) -> None:
    group._start_coalescing(device)


def end_coalescing(group: Any, device: torch.device) -> Any:
    return group._end_coalescing(device)


def factor_of(op: Any) -> float:
    """The factor of a PREMUL_SUM, which is a number or a tensor of one element."""
    return float(op.__getstate__()[1])


def unwrap_collective_result(tensor: Any) -> Any:
    """A functional collective returns a wrapper, which holds no memory of its own and waits when it is first used."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def is_in_blocking_send_or_recv() -> bool:
    """Whether dist.send() or dist.recv() has called the group's method that is running. They pass no such option."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name in ("send", "recv", "_send_or_receive"):
        frame = frame.f_back
    caller = frame and frame.f_back  # They call the group through isend() and irecv().
    return (
        caller is not None
        and caller.f_code.co_name in ("send", "recv")
        and caller.f_code.co_filename == dist.distributed_c10d.__file__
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
    _own_devices: Sequence[str] = ()

    def _set_group_name(self, name: str) -> None:
        self._name = name
        dist.ProcessGroup._set_group_name(self, name)  # type: ignore[arg-type]

    def getGroupName(self) -> str:
        return self._name

    group_name: Any = property(getGroupName)

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type in self._own_devices else dist.ProcessGroup._get_backend(self, device)


PythonProcessGroup: Any = dist.ProcessGroup if HAS_PYTHON_BACKENDS else _GroupThatIsItsOwnBackend


@functools.cache
def _python_backend(methods: type) -> Any:
    # The abilities are properties that ask the subclass, and so call themselves without end unless it has an answer.
    return type(_c10d.Backend)("Backend", (methods, _c10d.Backend), dict(_NO_ABILITIES))


def add_python_backend(group: Any, methods: type, devices: Sequence[str]) -> Any:
    """Give a PythonProcessGroup one back end with these methods for these devices, and return it.

    Where PyTorch has no Python back ends, this only lists the devices, and returns None.
    """
    backend = _python_backend(methods)(group.rank(), group.size()) if HAS_PYTHON_BACKENDS else None
    kind = dist.ProcessGroup.BackendType.CUSTOM
    for device in devices:
        group._register_backend(torch.device(device), kind, backend)
    group._set_default_backend(kind)
    if backend is None:
        vars(group).update(_NO_ABILITIES, _own_devices=devices)
    return backend
