"""Replace each of PyTorch's CUDA kernels by its CPU kernel, run on the same memory in the order of its stream."""

import atexit
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from simgpu import streams
from simgpu.aliases import CPU, map_tensors, on_host, tensors_in, zeros_on_host
from simgpu.cuda_only import CUDA_ONLY_KERNELS
from simgpu.library import library

Arguments = dict[str, Any]

# These launch no kernel, so PyTorch's own code runs.
KEPT = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_lazy_clone",
    "_local_scalar_dense",
    "_nested_view_from_buffer",
    "_reshape_alias",
    "as_strided",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}
# PyTorch registers this for all devices, and its choice for CUDA needs kernels that the CPU lacks.
ALSO_REPLACED = ["convolution"]
# An operator whose name starts with one of these takes CPU tensors beside CUDA tensors.
TAKE_CPU_TENSORS = ("_ctc_loss", "_foreach", "_fused", "_index_put")
# These write their running statistics, though their schemas do not say so.
WRITE_RUNNING_STATISTICS = {"native_batch_norm", "batch_norm_gather_stats_with_counts"}
# The other operators on sparse tensors are made of dense ones, or fail.
SPARSE_OPERATORS = ["_coalesce", "_to_dense", "add.Tensor", "add.out", "add_.Tensor", "mul.Tensor", "sparse_mask"]
# The CUDA generator's offset must be a multiple of this.
RANDOM_OFFSET_STEP = 4

_registrations = []  # PyTorch removes a library's kernels when it is collected.


class Kernel:
    """The CUDA kernel of one operator. `compute` does the work, on CPU tensors."""

    def __init__(self, operator: Any, compute: Callable[..., Any]) -> None:
        self.operator = operator
        self.compute = compute
        self.name = operator._opname

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        return {parameter.name: parameter for parameter in self.operator._schema.arguments}

    @functools.cached_property
    def out_names(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.is_out]

    @functools.cached_property
    def written_names(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.is_write]

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        arguments = dict(zip(self.parameters, positional, strict=False)) | keywords
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            if self.name.startswith("_foreach") and len(self.devices_of(arguments)) > 1:
                # The CPU's kernel for lists calls the plain operator on each tensor, whatever its device.
                cpu_keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return self.operator.redispatch(cpu_keys, *positional, **keywords)
            return self.launch(arguments)

    def launch(self, arguments: Arguments) -> Any:
        device = self.only_device(arguments)
        compute = self.bind(arguments, device)
        results = self.operator._schema.returns
        is_in_place = not self.out_names and results and results[0].alias_info is not None
        if results and not is_in_place:
            return self.launch_with_results(arguments, device, compute)
        aliases = map_tensors(on_host, arguments)
        written = self.written_tensors(arguments)
        streams.launch(self.name, device, lambda: compute(aliases), tensors_in(arguments), written)
        if self.name.startswith("_foreach"):  # The real kernels raise the versions, and autograd does not.
            torch.autograd.graph.increment_version([tensor for tensor in written if not tensor.is_inference()])
        return written[0] if is_in_place else None

    def launch_with_results(self, arguments: Arguments, device: torch.device, compute: Callable[..., Any]) -> Any:
        """The results must be allocated now, but on a busy stream their values can only be computed later."""
        aliases = self.without_outs(map_tensors(on_host, arguments))
        must_wait = self.waits_for_gpu(arguments)
        if must_wait:
            torch.cuda.current_stream(device).synchronize()
        is_computed = must_wait or streams.is_idle(device)
        if not is_computed:
            try:
                sample = compute(self.without_outs(map_tensors(zeros_on_host, arguments)))
            except (RuntimeError, IndexError):  # Zeros are not valid for every operator.
                if torch.cuda.is_current_stream_capturing():
                    raise
                streams.catch_up(device)
                is_computed = True
        if is_computed:
            sample = compute(aliases)
        results = self.allocate_results(sample, arguments, device)
        targets = [on_host(result) for result in tensors_in(results)]

        def fill_results() -> None:
            values = sample if is_computed else compute(self.without_outs(aliases))
            for target, value in zip(targets, tensors_in(values), strict=True):
                target.copy_(value)

        written = self.written_tensors(arguments) + tensors_in(results)
        streams.launch(self.name, device, fill_results, tensors_in(arguments), written)
        return results

    def without_outs(self, aliases: Arguments) -> Arguments:
        """An alias cannot be resized, so the CPU kernel gets empty tensors for `out`."""
        return aliases | {name: aliases[name].new_empty(0) for name in self.out_names}

    def allocate_results(self, sample: Any, arguments: Arguments, device: torch.device) -> Any:
        def allocate(like: torch.Tensor) -> torch.Tensor:
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

        if not self.out_names:
            return map_tensors(allocate, sample)
        outs = [arguments[name] for name in self.out_names]
        for out, like in zip(outs, tensors_in(sample), strict=True):
            if out.shape != like.shape:
                out.resize_(like.shape)
        return outs[0] if len(outs) == 1 else tuple(outs)

    def devices_of(self, arguments: Arguments) -> set[torch.device]:
        """A CPU tensor with no dimensions counts as a number, and an index may be on the CPU."""
        tensors = tensors_in([value for name, value in arguments.items() if name != "indices" or self.name != "index"])
        return {tensor.device for tensor in tensors if tensor.is_cuda or tensor.ndim}

    def only_device(self, arguments: Arguments) -> torch.device:
        devices = self.devices_of(arguments)
        if not devices:  # It is a factory, such as tril_indices.
            return torch.empty(0, device=arguments["device"]).device
        if self.name.startswith(TAKE_CPU_TENSORS):
            devices.discard(CPU)
        if len(devices) != 1 or CPU in devices:
            found = " and ".join(sorted({str(tensor.device) for tensor in tensors_in(arguments)}))
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.name} found {found}")
        return devices.pop()

    def written_tensors(self, arguments: Arguments) -> list[torch.Tensor]:
        names = self.written_names
        if self.name in WRITE_RUNNING_STATISTICS and arguments.get("training", True):
            names = [*names, "running_mean", "running_var"]
        return tensors_in([arguments.get(name) for name in names])

    def waits_for_gpu(self, arguments: Arguments) -> bool:
        """Whether the host needs the GPU's values, to return them or to know the shape of the result."""
        if self.name == "index":
            return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(arguments["indices"]))
        if self.name == "repeat_interleave":
            return arguments.get("output_size") is None
        tags = self.operator.tags
        return torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags

    def bind(self, arguments: Arguments, device: torch.device) -> Callable[[Arguments], Any]:
        """Return a function that computes from aliases, with the other arguments made fit for the CPU."""
        changes = self.numbers_as_tensors(arguments)
        if "device" in arguments:
            changes["device"] = CPU
        is_random = torch.Tag.nondeterministic_seeded in self.operator.tags
        seed = next_seed(arguments.get("generator"), device) if is_random else None

        def compute(aliases: Arguments) -> Any:
            values = aliases | changes
            if is_random:
                values["generator"] = None if seed is None else torch.Generator().manual_seed(seed)
            # Python cannot take an argument named `self` by keyword.
            positional = [values.pop(name) for name in aliases if not self.parameters[name].kwarg_only]
            return self.compute(*positional, **values)

        return compute

    def numbers_as_tensors(self, arguments: Arguments) -> Arguments:
        """PyTorch hands a Python kernel the 2 of `tensor % 2` as a number, which few operators take back."""
        if torch._C._should_allow_numbers_as_tensors(self.name):
            return {}
        return {
            name: torch.tensor(value, dtype=torch.result_type(tensors_in(arguments)[0], value), device=CPU)
            for name, value in arguments.items()
            if isinstance(value, int | float | complex) and isinstance(self.parameters[name].type, torch.TensorType)
        }


def next_seed(generator: torch.Generator | None, device: torch.device) -> int | None:
    """Advance a CUDA generator and derive a seed from it, so that seeding and saving its state work as on a GPU.

    A kernel in a graph must draw anew at each replay. It gets no seed, and draws from the CPU's generator.
    """
    if torch.cuda.is_current_stream_capturing():
        return None
    generator = generator or torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + RANDOM_OFFSET_STEP)
    return hash((generator.initial_seed(), offset))


def through_host(operator: Any) -> Callable[..., Any]:
    """A kernel that copies to the CPU and back. It waits for the GPU, as most real kernels on sparse tensors do."""

    def kernel(*positional: Any, **keywords: Any) -> torch.Tensor:
        result = operator(*map_tensors(torch.Tensor.cpu, positional), **map_tensors(torch.Tensor.cpu, keywords))
        target = positional[0] if operator._opname.endswith("_") else keywords.get("out")
        if target is None:
            return result.to(tensors_in(positional)[0].device)
        return target.copy_(result.to(target.device))

    return kernel


def copy_kernel() -> Callable[..., Any]:
    """A copy between devices keeps PyTorch's own code, which orders the streams and calls cudaMemcpyAsync."""
    operator = torch.ops.aten.copy_.default
    between_devices = torch.library.get_kernel(operator, "CUDA")
    on_one_device = Kernel(operator, operator)

    def kernel(keys: Any, target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
        if isinstance(source, torch.Tensor) and source.device != target.device:
            return between_devices.call_boxed(keys, target, source, non_blocking)
        return on_one_device(target, source)

    return kernel


def check_for_nan(tensor: torch.Tensor) -> None:
    """The kernel of TORCH_NCCL_NAN_CHECK=1. Like the real one, it raises nothing and stops the GPU."""
    if tensor.is_floating_point() and tensor.isnan().any():
        print("simgpu: TORCH_NCCL_NAN_CHECK found a NaN in the input of a collective.", file=sys.stderr, flush=True)
        library().simgpu_fail_assertion()


def aten_operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def replace_aten_kernels() -> None:
    aten = torch.library.Library("aten", "IMPL")
    _registrations.append(aten)
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = [name.removeprefix("aten::") for name in registered if name.startswith("aten::")]
    for operator in map(aten_operator, names + ALSO_REPLACED):
        if operator._opname.startswith("_to_sparse"):
            aten.impl(operator, through_host(operator), "CUDA")
        elif operator._opname not in KEPT:
            aten.impl(operator, Kernel(operator, CUDA_ONLY_KERNELS.get(operator, operator)), "CUDA")
    aten.impl("copy_", copy_kernel(), "CUDA", with_keyset=True)
    for operator in map(aten_operator, SPARSE_OPERATORS):
        aten.impl(operator, through_host(operator), "SparseCUDA")


def replace_nan_check() -> None:
    c10d = torch.library.Library("c10d", "IMPL")
    _registrations.append(c10d)
    c10d.impl("check_for_nan", Kernel(torch.ops.c10d.check_for_nan.default, check_for_nan), "CUDA")


def install() -> None:
    """Call once, when `torch` has been imported. It does not start CUDA, so the process may still fork."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that kernels are being replaced.
        replace_aten_kernels()
        replace_nan_check()
    # With these off, PyTorch builds the same operators from kernels that the CPU has too.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.cuda._sleep = streams.sleep
    # Until CUDA starts, PyTorch has NVML count the GPUs, and NVML would count the machine's real ones.
    gpu_count = int(os.environ["SIMGPU_COUNT"])
    torch.cuda._raw_device_count_nvml = lambda: gpu_count
    atexit.register(library().simgpu_shut_down)
