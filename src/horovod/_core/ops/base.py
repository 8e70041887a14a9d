"""The base class of the collectives on tensors, with its checks of the caller's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import xxhash

from horovod._core.engine import Operation
from horovod._core.transport import ACCELERATOR, Communicator, StreamOrder, Transport, has_backend
from horovod._errors import ArgumentError, TensorTypeError
from horovod._torch_private import version_of

Form = tuple[str, str, tuple[int, ...]]  # a tensor's dtype, type of device and shape, as plain values

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items() if "qint" not in name and "quint" not in name}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


class TensorOperation(Operation):
    """A collective on a list of tensors, whose result is also a list. A single tensor is a list of one."""

    sources: list[torch.Tensor]
    has_large_payloads = False  # The control channel's `large_payload_bytes` applies to it.
    holds_pickles = False  # Its CPU tensors will be unpickled. All ranks must agree on that.

    def _set_sources(self, tensors: Sequence[Any], name: str | None, in_place: bool = False) -> str:
        """Check and keep the caller's tensors and name. Return the words that name this operation in an error."""
        if name is not None and type(name) is not str:
            if not isinstance(name, str):
                raise ArgumentError(f"{self.kind} needs a string as its name, and got {name!r}.")
            name = "".join(name)
        self.name = name or None
        what = self._words_for_errors()
        self.sources = sources = sources_of(tensors, what, in_place)
        if not sources[0].is_cpu:
            self.order = StreamOrder.after_current([sources[0].device], sources)
        return what

    def _words_for_errors(self) -> str:
        return f"{self.kind} '{self.name}'" if self.name else self.kind

    def _set_targets(self, in_place: bool, what: str) -> None:
        """Allocate the result tensors. This happens on the caller's thread, so that they belong to its stream."""
        self.targets = targets_for(self.sources, in_place, what)
        if self.order is not None and not in_place:
            self.order = StreamOrder.after_current([self.sources[0].device], [*self.sources, *self.targets])

    def _payload(self, communicator: Communicator, shares: Sequence[int] = ()) -> bytes | None:
        """Return the source's bytes if they can go with the request. See [Note: Inline payloads].

        If `shares` gives the number of rows meant for each rank, this rank's own rows are left out.
        """
        first, start, stop = self.sources[0], 0, 0
        if shares and first.nbytes:
            row_bytes = first.nbytes // len(first)
            start = sum(shares[: communicator.rank]) * row_bytes
            stop = start + shares[communicator.rank] * row_bytes
        fits = self._fits_inline(communicator, first.nbytes - (stop - start))
        return communicator.inline.payload_of(first, start, stop) if fits else None

    def _fits_inline(self, communicator: Communicator, nbytes: int) -> bool:
        control = communicator.control
        limit = (self.has_large_payloads and control.large_payload_bytes) or control.payload_bytes
        return nbytes <= limit and len(self.sources) == 1 and self.sources[0].is_cpu

    def _transport(self, communicator: Communicator, payloads: Sequence[Any]) -> Transport:
        """Use the inline payloads if every rank sent one, and otherwise the transport of the tensors' device."""
        if None in payloads:
            return self._transport_on(communicator, self.sources[0].device)
        return communicator.inline.holding(payloads)

    def _transport_on(self, communicator: Communicator, device: torch.device) -> Transport:
        return communicator.transport_for_pickles() if self.holds_pickles else communicator.transport(device)

    def _refuse_scalars(self, what: str) -> None:
        if any(source.ndim == 0 for source in self.sources):
            raise ArgumentError(f"{what} splits along the first dimension, which a scalar lacks. Use reshape(1).")

    def _row_forms(self) -> tuple[Any, ...]:
        return tuple((dtype, device, shape[1:]) for dtype, device, shape in map(form_of, self.sources))


def is_usable_as_it_is(tensor: Any) -> bool:
    """Whether it is a contiguous CPU tensor that usable() would return unchanged."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.requires_grad or tensor.is_nested:
        return False
    try:
        # is_inference() would release the GIL, and so let the progress thread interrupt a burst.
        version_of(tensor)
        return tensor.is_contiguous() and tensor.data_ptr() != 0 and not tensor.is_quantized
    except RuntimeError:  # An inference tensor has no version, and one of another layout has no address.
        return False


def usable(tensor: Any, what: str, in_place: bool = False) -> torch.Tensor:
    """Return an alias of `tensor` that any thread may read and write, outside autograd."""
    if (
        type(tensor) not in _ORDINARY
        or tensor.layout is not torch.strided
        or not (tensor.is_cpu or has_backend(tensor.device))
    ):
        _refuse_unless_dense(tensor, what)
    if tensor.is_nested or tensor.dtype not in _DTYPE_NAMES:
        raise TensorTypeError(f"{what} got a {'nested' if tensor.is_nested else 'quantized'} tensor; pass a plain one.")
    if not tensor.data_ptr() and tensor.numel():
        if in_place or not tensor.untyped_storage().nbytes():
            raise TensorTypeError(f"{what} got a tensor that holds no memory. If it is a gradient, pass its clone().")
        tensor = tensor.clone()  # Autograd may represent zeros by a tensor without memory.
    if tensor.is_inference():
        with torch.inference_mode(False):
            alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return tensor.detach() if tensor.requires_grad else tensor


def _refuse_unless_dense(tensor: Any, what: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TensorTypeError(
            f"{what} needs a torch.Tensor, not {type(tensor).__name__}. Convert it with torch.as_tensor(), "
            "or use broadcast_object() or allgather_object()."
        )
    if tensor.layout is not torch.strided:
        raise TensorTypeError(
            f"{what} needs a dense tensor, and got layout {tensor.layout}. "
            "Call to_dense() on it, or use sparse_allreduce_async()."
        )
    if not (tensor.is_cpu or has_backend(tensor.device)):
        raise TensorTypeError(
            f"{what} got a tensor on device '{tensor.device}', for which Roundel has no back end. Move it to the CPU "
            f"or to '{ACCELERATOR}'."
        )
    if torch.nn.parameter.is_lazy(tensor):
        raise TensorTypeError(f"{what} got a lazy parameter. Run one batch through the model first.")
    if tensor.numel() and not tensor.data_ptr():
        raise TensorTypeError(f"{what} got a {type(tensor).__name__}, which holds no memory; pass a plain tensor.")


def sources_of(tensors: Sequence[Any], what: str, in_place: bool) -> list[torch.Tensor]:
    sources = [usable(tensor, what, in_place) for tensor in tensors]
    if len(sources) != 1 and len({source.device for source in sources}) != 1:
        devices = " and ".join(sorted({str(source.device) for source in sources})) or "an empty list"
        raise ArgumentError(f"{what} needs one or more tensors, all on one device, and got {devices}.")
    return sources


def targets_for(sources: list[torch.Tensor], in_place: bool, what: str) -> list[torch.Tensor]:
    if in_place:
        for source in sources:
            if not source.is_contiguous() and overlaps_itself(source):
                raise ArgumentError(f"{what} cannot write into an expanded tensor. Pass its clone().")
        return sources
    if torch.is_inference_mode_enabled():  # Another thread, which is not in inference mode, may have to fill them.
        with torch.inference_mode(False):
            return targets_for(sources, in_place, what)
    return [torch.empty_like(source) for source in sources]


def overlaps_itself(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True))


def form_of(tensor: torch.Tensor) -> Form:
    return _DTYPE_NAMES[tensor.dtype], "cpu" if tensor.is_cpu else tensor.device.type, (*tensor.shape,)


def loose_form_of(tensor: torch.Tensor) -> Form:
    """Return a form in which a scalar equals a tensor of one element, since torch.distributed scripts mix the two."""
    dtype, device, shape = form_of(tensor)
    return dtype, device, shape or (1,)


def form_facts(forms: Sequence[Form], labels: Sequence[str] = (), shape_label: str = "shape") -> dict[str, str]:
    facts = {"the number of tensors": str(len(forms))}
    for at, (dtype, device, shape) in enumerate(forms):
        whose = f" of {labels[at]!r}" if labels else f" of tensor {at}" if len(forms) > 1 else ""
        facts |= {
            f"the {shape_label}{whose}": str(list(shape)),
            f"the dtype{whose}": dtype,
            f"the device{whose}": device,
        }
    return facts


def hash_repr(value: object) -> int:
    """A hash of a plain value that, unlike hash(), is the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(value).encode())


def backward_name(name: str | None) -> str | None:
    """The name of the collective that computes the gradient of the one with this name."""
    return name and f"{name}.gradient"
