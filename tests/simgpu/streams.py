"""Run Python functions as kernels, in the order of a simulated stream."""

import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from simgpu.aliases import extent
from simgpu.library import PythonRunner, Span, library

CYCLES_PER_MICROSECOND = 2000  # The simulated GPU's clock runs at 2 GHz.
_LIBRARY_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__))


class _Job:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.launching_thread = threading.get_ident()
        self.error: BaseException | None = None


_jobs: dict[int, _Job] = {}
_job_numbers = itertools.count()


@PythonRunner
def _run_job(number: int, is_in_graph: bool) -> None:
    job = _jobs[number] if is_in_graph else _jobs.pop(number)
    try:
        with torch.inference_mode():
            job.function()
    except BaseException as error:
        if threading.get_ident() == job.launching_thread:
            job.error = error
        else:  # The caller has gone on, so it learns of the error as of an assertion in a real kernel.
            traceback.print_exc()
            library().simgpu_fail_assertion()


def _current_stream(device: torch.device) -> tuple[int, int]:
    return torch._C._cuda_getCurrentRawStream(device.index), device.index


def _calling_line() -> str:
    """The innermost line that is neither PyTorch's nor the simulator's. Autograd's threads have none."""
    frame = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    if frame is None:
        return "in a thread of PyTorch's"
    return f"at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _spans(tensors: Sequence[torch.Tensor], is_written: bool) -> list[Span]:
    return [
        Span(tensor.data_ptr(), extent(tensor) * tensor.itemsize, is_written) for tensor in tensors if tensor.is_cuda
    ]


def launch(
    name: str,
    device: torch.device,
    function: Callable[[], Any],
    reads: Sequence[torch.Tensor],
    writes: Sequence[torch.Tensor] = (),
) -> None:
    """Run `function` when the current stream of `device` gets to it. It must hold no CUDA tensor, only aliases."""
    spans = _spans(writes, is_written=True) + _spans(reads, is_written=False)
    number = next(_job_numbers)
    job = _jobs[number] = _Job(function)
    label = f"{name} {_calling_line()}".encode()
    library().simgpu_launch(*_current_stream(device), label, (Span * len(spans))(*spans), len(spans), _run_job, number)
    if job.error is not None:
        raise job.error


def is_idle(device: torch.device) -> bool:
    """Whether a kernel on the current stream would run at once."""
    return library().simgpu_is_idle(*_current_stream(device))


def catch_up(device: torch.device) -> None:
    """Wait for the current stream, in a way that hides no race."""
    library().simgpu_catch_up(*_current_stream(device))


def sleep(cycles: int) -> None:
    """Stands in for torch.cuda._sleep."""
    device = torch.device("cuda", torch.cuda.current_device())
    library().simgpu_sleep(*_current_stream(device), cycles // CYCLES_PER_MICROSECOND)
