"""Counts, on the CPU, the operations that would launch a kernel or make the host wait on a GPU."""

import contextlib
import dataclasses

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# These return a Python value, or a tensor whose shape depends on the values of their input.
READS = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
# These launch no kernel, although their schemas do not mark them as views.
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "promote_types"}


@dataclasses.dataclass
class Counts:
    """The names of the operations that ran. A foreach operation counts once."""

    reads: list[str] = dataclasses.field(default_factory=list)
    operations: list[str] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def count_dispatches():
    """Yield the Counts of the calling thread, including its backward passes.

    A tensor that is created inside the block with `device="cpu"` would be on the host in a GPU job too, so reading it
    does not count.
    """
    counts, host_tensors = Counts(), []

    def record_read(name, tensor):
        if not any(tensor is each for each in host_tensors):
            counts.reads.append(name)

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.overloadpacket.__name__
            has_mask = name == "index" and any(each is not None and each.dtype == torch.bool for each in args[1])
            if name in READS or has_mask:
                record_read(name, args[0])
            elif func.namespace == "aten" and not func.is_view and name not in FREE:
                counts.operations.append(name)
            return func(*args, **(kwargs or {}))

    class Conversions(TorchFunctionMode):
        """Tensor.tolist() does not go through the dispatcher."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.tolist:
                record_read("tolist", args[0])
            result = func(*args, **(kwargs or {}))
            if kwargs and kwargs.get("device") == "cpu":
                host_tensors.append(result)
            return result

    with Conversions(), Operations():
        yield counts
