"""Building Horovod's reductions from a transport's. It adds averages, scale factors, complex numbers and Adasum."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._core.ops.adasum import adasum
from horovod._core.transport import CPU, Communicator, ReduceOp, Transport, move_one
from horovod._errors import ArgumentError, TensorTypeError

_AVERAGE, _ADASUM = ReduceOp.Average, ReduceOp.Adasum  # Looking up a member of an enum is slow.
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_NUMBERS = _FLOATS | {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_COMPLEX = {torch.complex64, torch.complex128}
_DTYPES_OF = {
    ReduceOp.Average: _NUMBERS | _COMPLEX,
    ReduceOp.Sum: _NUMBERS | _COMPLEX,
    ReduceOp.Adasum: _FLOATS,
    ReduceOp.Min: _NUMBERS | {torch.bool},
    ReduceOp.Max: _NUMBERS | {torch.bool},
    ReduceOp.Product: _NUMBERS,
}

# The arguments are the source, the target, the op, the divisor, and the number of real values in each of the caller's
# elements, which is 2 for a complex tensor.
Collective = Callable[[torch.Tensor, torch.Tensor, ReduceOp, float, int], None]


@dataclasses.dataclass(frozen=True)
class Reduction:
    op: ReduceOp
    prescale: float = 1.0
    postscale: float = 1.0

    @functools.cached_property
    def spec(self) -> tuple[int, float, float]:
        return int(self.op), self.prescale, self.postscale

    @functools.cached_property
    def fold(self) -> ReduceOp:
        """The op that the transport applies. An average is a sum that is then divided."""
        return ReduceOp.Sum if self.op == ReduceOp.Average else self.op

    @functools.cached_property
    def direct_dtypes(self) -> set[torch.dtype]:
        """The dtypes that a transport can reduce as they are, with no scaling or conversion before or after."""
        if self.prescale != 1 or self.postscale != 1 or self.op == ReduceOp.Adasum:
            return set()
        return _FLOATS if self.op == ReduceOp.Average else _DTYPES_OF[self.op] - _COMPLEX

    @property
    def is_additive(self) -> bool:
        """Whether the op adds the ranks' tensors, so that the same op also combines their gradients."""
        return self.op in (ReduceOp.Average, ReduceOp.Sum, ReduceOp.Adasum)

    def divisor(self, size: int) -> int:
        return size if self.op == _AVERAGE else 1

    def check(self, tensors: Sequence[torch.Tensor], what: str) -> None:
        for tensor in tensors:
            if tensor.dtype not in _DTYPES_OF[self.op]:
                raise TensorTypeError(
                    f"{what} cannot take the {self.op.name} of a {tensor.dtype} tensor. "
                    "Convert the tensor, as with .float(), or choose another op."
                )

    def neutral(self, dtype: torch.dtype) -> float:
        """The identity element, which a rank can contribute without changing the result."""
        if self.op not in (ReduceOp.Min, ReduceOp.Max):
            return int(self.op == ReduceOp.Product)
        if dtype == torch.bool:
            return self.op == ReduceOp.Min
        if dtype.is_floating_point:
            return math.inf if self.op == ReduceOp.Min else -math.inf
        return torch.iinfo(dtype).max if self.op == ReduceOp.Min else torch.iinfo(dtype).min

    def allreduce(
        self, communicator: Communicator, sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
    ) -> None:
        """Reduce tensors of one device into `targets`, which may be `sources`. Call it from inside an operation."""
        is_cpu = sources[0].is_cpu
        transport = communicator.transport(CPU if is_cpu else sources[0].device)
        move = functools.partial(self._allreduce_flat, transport)
        if self.op == _ADASUM:  # Adasum's weights are per tensor, so tensors cannot be fused.
            for source, target in zip(sources, targets, strict=True):
                move_one(move, source, target)
        elif is_cpu or not all(source.dtype in self.direct_dtypes for source in sources):
            communicator.fuser.move_all(transport, move, sources, targets)
        else:
            fold, divisor = self.fold, self.divisor(transport.size)
            communicator.fuser.move_all(
                transport, move, sources, targets, lambda flats: transport.allreduce_each(flats, fold, divisor)
            )

    def _allreduce_flat(self, transport: Transport, source: torch.Tensor, target: torch.Tensor) -> None:
        if not source.numel():
            return
        if source.dtype in self.direct_dtypes:
            transport.allreduce(source, target, self.fold, self.divisor(transport.size))
        else:
            collective = functools.partial(_allreduce_or_adasum, transport)
            self._scale_around(collective, transport.size, source, target, may_be_in_place=True)

    def reducescatter(
        self, transport: Transport, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]
    ) -> None:
        def collective(source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float, width: int) -> None:
            transport.reducescatter(source, target, [count * width for count in counts], op, divisor)

        if not source.numel():
            return
        if source.dtype in self.direct_dtypes:
            collective(source, target, self.fold, self.divisor(transport.size), 1)
        else:
            self._scale_around(collective, transport.size, source, target, may_be_in_place=False)

    def _scale_around(
        self, collective: Collective, size: int, source: torch.Tensor, target: torch.Tensor, may_be_in_place: bool
    ) -> None:
        """Run `collective` on a tensor whose dtype is not direct, and scale or convert it before and after."""
        divisor = self.divisor(size)
        if source.is_floating_point() or source.is_complex():
            width = 1 + source.is_complex()
            if width == 2:
                source, target = (torch.view_as_real(tensor).view(-1) for tensor in (source, target))
            if self.prescale != 1:
                source = torch.mul(source, self.prescale, out=target if may_be_in_place else None)
            collective(source, target, self.fold, divisor, width)
            if self.postscale != 1:
                target.mul_(self.postscale)
        else:
            # Integers are scaled in double precision and rounded toward zero. A mean must not wrap around.
            wide = (source if self.prescale == 1 else source.double() * self.prescale).long()
            total = torch.empty_like(target, dtype=torch.int64)
            collective(wide, total, self.fold, 1, 1)
            if self.postscale == 1:
                target.copy_(total.div_(divisor, rounding_mode="trunc"))
            else:
                target.copy_((total.double() * self.postscale / divisor).long())


def _allreduce_or_adasum(
    transport: Transport, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float, _: int
) -> None:
    if op == _ADASUM:
        adasum(transport, source, target)
    else:
        transport.allreduce(source, target, op, divisor)


@functools.lru_cache(maxsize=256)
def _reduction(op: int, prescale: float, postscale: float) -> Reduction:
    if not (math.isfinite(prescale) and math.isfinite(postscale)):
        raise ValueError
    return Reduction(ReduceOp(op), float(prescale), float(postscale))


def reduction_of(op: Any, prescale: Any = 1.0, postscale: Any = 1.0) -> Reduction:
    try:
        return _reduction(op, float(prescale), float(postscale))
    except (TypeError, ValueError):
        raise ArgumentError(
            f"op must be one of {', '.join(f'hvd.{known.name}' for known in ReduceOp)}, and the scale factors must be "
            f"finite numbers. Got op={op!r}, prescale_factor={prescale!r}, postscale_factor={postscale!r}."
        ) from None


def reduction_facts(spec: tuple[int | str, float, float]) -> dict[str, str]:
    op = spec[0] if isinstance(spec[0], str) else ReduceOp(spec[0]).name
    return {"the op": op, "prescale_factor": str(spec[1]), "postscale_factor": str(spec[2])}


def choose_op(op: Any, average: bool | None) -> Any:
    """Return the op that the caller chose, with either `op` or the older `average` keyword."""
    if average is None:
        return ReduceOp.Average if op is None else op
    if op is not None:
        raise ArgumentError("Both op= and the older average= were given. Pass op=hvd.Average or op=hvd.Sum alone.")
    return ReduceOp.Average if average else ReduceOp.Sum


def gradient_op(op: Any, predivide: float) -> ReduceOp:
    """Check the op and the gradient_predivide_factor that a script gave for its gradients."""
    checked = reduction_of(op).op
    if not reduction_of(op).is_additive:
        raise ArgumentError(f"Gradients are reduced with op=Average, Sum or Adasum, not {checked.name}.")
    if not predivide > 0 or (predivide != 1 and checked != ReduceOp.Average):
        raise ArgumentError(
            f"gradient_predivide_factor must be positive, and needs op=Average. Got {predivide} with {checked.name}."
        )
    return checked


SUM, AVERAGE = Reduction(ReduceOp.Sum), Reduction(ReduceOp.Average)
