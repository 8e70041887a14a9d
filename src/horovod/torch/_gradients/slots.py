"""What is known about each parameter's gradient."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from horovod._core import Operation, ReduceOp
from horovod._torch_private import version_of

if TYPE_CHECKING:
    from horovod.torch._gradients.buckets import Bucket


@dataclasses.dataclass(eq=False)
class Policy:
    """One optimizer's way of reducing, and its place in its step."""

    op: ReduceOp
    compression: Any
    predivide: float
    sparse_as_dense: bool
    passes_per_step: int
    wait_in_backward: bool
    group_count: int = 0
    group_of: dict[int, int] = dataclasses.field(default_factory=dict)  # by the id() of a parameter
    averaging_period: int | None = None  # of local SGD
    # A guard keeps its parameter alive, so the optimizer holds the guards, and not the parameter's own hook.
    guards: Callable[[], Guards | None] = lambda: None

    passes: int = 0  # since the last step
    cleared_at: int = 0  # the reducer's clock at the last step() or zero_grad()


class Guards(dict["Slot", tuple[Any, Any]]):
    """For each slot, the autograd node that is hooked, and the kind of tensor that it serves."""


def _nothing() -> None:
    return None


class Slot:
    __slots__ = (
        "__weakref__", "bucket", "dim_order", "flight", "is_local", "leader", "name", "number", "parameter", "policy",
        "reduced", "reduced_at", "share", "version",
    )  # fmt: skip

    def __init__(self, number: int, name: str, parameter: Callable[[], Any], policy: Policy) -> None:
        self.number, self.name, self.parameter, self.policy = number, name, parameter, policy
        self.is_local = False  # autograd has added to the gradient since it was last reduced
        self.reduced: Callable[[], torch.Tensor | None] = _nothing  # the tensor that was, weakly
        self.reduced_at = -1
        self.version = -1  # of the gradient when this package last saw it
        self.share = 1.0  # the factor that turns the reduced gradient back into one rank's part of it
        self.leader: int | None = None  # the rank whose edits count, when others got the gradient inside step()
        self.bucket: Bucket | None = None  # if it may be reduced before its pass ends
        self.flight: Operation | None = None
        self.dim_order: tuple[int, ...] = ()  # if the parameter is not contiguous, and is laid out alike on all ranks

    def gradient(self) -> torch.Tensor | None:
        parameter = self.parameter()
        return None if parameter is None else parameter.grad

    def is_fresh(self, policy: Policy) -> bool:
        return self.reduced_at > policy.cleared_at

    def take_own_share(self) -> None:
        """Scale a reduced gradient so that reducing it again counts it once."""
        share, self.share = self.share, 1.0
        gradient = self.gradient()
        if share != 1 and gradient is not None and (gradient is self.reduced() or self.is_fresh(self.policy)):
            gradient.detach().mul_(share)

    def guard(self, before_accumulating: Callable[[Slot], None]) -> None:
        """Have autograd call `before_accumulating` each time that it is about to add to the gradient."""
        guards, parameter = self.policy.guards(), self.parameter()
        kind = (parameter.dtype, parameter.device)  # a parameter gets a new node when either changes
        if guards is None or (self in guards and guards[self][1] == kind):
            return
        with thawed(parameter), torch.inference_mode(False), torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(parameter).node
        # Not a tensor hook, which would also fire in torch.autograd.grad(), where nothing is added.
        node.register_prehook(lambda _: before_accumulating(self))
        guards[self] = node, kind


def dense_gradients(slots: Sequence[Slot]) -> list[torch.Tensor] | None:
    """The slots' gradients, if each has one that is dense and holds memory. This usual case is quick to tell."""
    try:
        gradients = [slot.parameter().grad for slot in slots]
        if all(map(torch.Tensor.data_ptr, gradients)):
            return gradients
        return gradients if all(each.data_ptr() or not each.numel() for each in gradients) else None
    except (AttributeError, TypeError, RuntimeError):  # no parameter, no gradient, or a sparse one
        return None


def mark_reduced(slots: Sequence[Slot], gradients: Sequence[torch.Tensor], clock: int, share: float) -> None:
    for slot, reference, version in zip(slots, map(weakref.ref, gradients), map(version_of, gradients), strict=True):
        slot.is_local, slot.reduced_at, slot.share = False, clock, share
        slot.reduced, slot.version = reference, version


@contextlib.contextmanager
def thawed(parameter: torch.Tensor) -> Iterator[None]:
    """A frozen parameter refuses hooks, though it may be trained later."""
    frozen = not parameter.requires_grad
    parameter.requires_grad_(True)
    try:
        yield
    finally:
        parameter.requires_grad_(not frozen)
