"""What this rank knows about each parameter's gradient, and every change to that knowledge."""

from __future__ import annotations

import collections
import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from horovod._core import Operation, ReduceOp, user_line
from horovod._torch_private import version_of


class GradientState(enum.Enum):
    UNSEEN = enum.auto()  # There is no gradient, or the script assigned it.
    LOCAL = enum.auto()  # Autograd has added this rank's part to it since it was last reduced.
    IN_FLIGHT = enum.auto()  # Its bucket was submitted while the backward pass goes on.
    REDUCED = enum.auto()  # It was the same on all ranks when its reduction ended. The script may have edited it.


UNSEEN, LOCAL, IN_FLIGHT, REDUCED = GradientState


@dataclasses.dataclass(eq=False)
class ReduceOptions:
    """The arguments of one DistributedOptimizer."""

    op: ReduceOp
    compression: Any
    predivide: float
    sparse_as_dense: bool
    passes_per_step: int
    wait_in_backward: bool
    group_count: int = 0
    group_of: dict[int, int] = dataclasses.field(default_factory=dict)  # each listed parameter's group, by its id()
    averaging_period: int | None = None  # for local SGD
    shard_state: bool = False


@dataclasses.dataclass(eq=False)
class TrackedOptimizer:
    """One optimizer's progress through its step. It holds no reference to the optimizer or to a parameter."""

    options: ReduceOptions
    # Times are counts of the process set's reductions, so they are the same on every rank.
    cleared_at: int  # the time of the last step() or zero_grad()
    reduced_at: int = 0  # the time of the latest reduction of any of its gradients
    states: list[ParameterState] = dataclasses.field(default_factory=list)
    is_numbered: bool = True
    is_syncing: bool = True  # False inside no_sync()
    passes: int = 0  # backward passes since the last step
    # The checks set this when they want to see local gradients. It gets a bucket's states, and the time.
    before_reduction: Callable[[Sequence[ParameterState], int], None] | None = None
    # For [Note: Discarded passes]: each parameter's latest result that was thrown away, and the script's lines.
    discarded: dict[int, int] = dataclasses.field(default_factory=dict)
    backward_line: str = ""
    discard_lines: tuple[str, str] = ("", "")  # the script's lines of the backward(), and of the discard

    def is_due(self, more_passes: int = 0) -> bool:
        """Whether a backward pass should reduce the gradients, once `more_passes` further passes have ended."""
        return self.is_syncing and self.passes + more_passes >= self.options.passes_per_step


def _nothing() -> None:
    return None


class ParameterState:
    """The only code that changes a gradient's state. Changes take lists, since a call for each tensor costs time."""

    __slots__ = (
        "__weakref__", "bucket", "dim_order", "hooks", "name", "number", "owner", "parameter", "reduced",
        "reduced_at", "share", "status", "version", "work",
    )  # fmt: skip

    def __init__(self, name: str, owner: TrackedOptimizer) -> None:
        self.name, self.owner = name, owner
        self.number = -1  # the same on every rank, once it is given
        self.parameter: Callable[[], Any] = _nothing  # a weak reference
        self.hooks: dict[str, Any] = {}  # the handles of this package's hooks on the parameter
        self.bucket: Any = None  # its Bucket, if that may be reduced before the pass ends
        self.dim_order: tuple[int, ...] = ()  # set if the parameter is not contiguous, and is laid out alike everywhere
        self.reduced: Callable[[], torch.Tensor | None] = _nothing  # a weak reference to the last reduced gradient
        self.version = -1  # the gradient's version counter when it was last recorded, which reveals in-place edits
        self.share = 1.0  # the factor that turns the reduced gradient back into this rank's part of it
        self.status = UNSEEN
        self.restart()

    def restart(self) -> None:
        """Forget what was agreed with the last generation's ranks."""
        self.status = LOCAL if self.status is IN_FLIGHT else self.status
        self.reduced_at = -1
        self.work: Operation | None = None  # the bucket that was submitted and has not been waited for

    def gradient(self) -> torch.Tensor | None:
        parameter = self.parameter()
        return None if parameter is None else parameter.grad

    def is_local(self) -> bool:
        return self.status is LOCAL or self.status is IN_FLIGHT

    def is_fresh(self) -> bool:
        """Whether it was reduced since its optimizer's last step() or zero_grad()."""
        return self.reduced_at > self.owner.cleared_at

    def holds_result(self, accumulations: int = 0) -> bool:
        """Whether nothing has changed the reduced gradient but this many additions by autograd."""
        gradient = self.gradient()
        if gradient is not None and gradient.requires_grad:  # create_graph=True makes autograd add out of place
            return True
        is_same = gradient is not None and gradient is self.reduced()
        return is_same and version_of(gradient) == self.version + accumulations  # type: ignore[arg-type]

    def holds_old_result(self, accumulations: int = 0) -> bool:
        """Whether the gradient was stepped with and has not been cleared since."""
        is_same = (gradient := self.reduced()) is not None and gradient is self.gradient()
        return is_same and not self.is_fresh() and self.holds_result(accumulations)

    def note_discard(self) -> None:
        owner = self.owner
        if self.reduced_at not in owner.discarded.values():
            owner.discard_lines = owner.backward_line, user_line()
        owner.discarded[self.number], self.reduced = self.reduced_at, _nothing

    def take_own_share(self) -> None:
        """Scale a reduced gradient so that reducing it again counts it once."""
        share, self.share = self.share, 1.0
        gradient = self.gradient()
        if share == 1 or gradient is None or not (gradient is self.reduced() or self.is_fresh()):
            return
        if gradient.requires_grad:
            with torch.enable_grad():
                self.parameter().grad = gradient * share
        else:
            before = version_of(gradient)
            self.version += version_of(gradient.mul_(share)) - before  # so this does not count as an edit

    def treat_as_own(self) -> None:
        """The script has assigned the gradient, so it is this rank's part alone."""
        self.share = 1.0

    def end_flight(self) -> None:
        """Its bucket has been waited for. One that was withdrawn leaves the gradient local."""
        self.work = None
        if self.status is IN_FLIGHT:
            self.status = LOCAL

    def forget(self) -> None:
        self.status, self.share, self.work = UNSEEN, 1.0, None

    def follow(self, gradient: torch.Tensor | None) -> None:
        """Record this tensor, at its present version, as the last reduced gradient."""
        self.reduced = _nothing if gradient is None else weakref.ref(gradient)
        self.version = -1 if gradient is None else version_of(gradient)

    @staticmethod
    def mark_local(states: Sequence[ParameterState]) -> None:
        """Autograd has added to these gradients, once for each time that a state is listed."""
        added_to_results = []
        for state in states:
            state.status = LOCAL
            if state.reduced_at > state.owner.cleared_at:
                added_to_results.append(state)
        for state, count in collections.Counter(added_to_results).items() if added_to_results else ():
            if state.holds_result(count):
                state.version += count
            else:
                state.note_discard()

    @staticmethod
    def mark_in_flight(states: Sequence[ParameterState], work: Operation) -> None:
        for state in states:
            state.status, state.work = IN_FLIGHT, work

    @staticmethod
    def mark_reduced(
        states: Sequence[ParameterState], gradients: Sequence[torch.Tensor], time: int, share: float
    ) -> None:
        """Record the results of a reduction. All the states must belong to one optimizer."""
        states[0].owner.reduced_at = time
        references, versions = map(weakref.ref, gradients), map(version_of, gradients)
        for state, reference, version in zip(states, references, versions, strict=True):
            state.status, state.reduced_at, state.share = REDUCED, time, share
            state.reduced, state.version = reference, version

    @staticmethod
    def mark_left_local(states: Iterable[ParameterState], is_on_old_results: bool) -> None:
        """A pass has ended without reducing these gradients. Their versions will show whether the script edits them."""
        for state in states:
            gradient = state.gradient()
            state.version = -1 if gradient is None or state.work else version_of(gradient)
            if not is_on_old_results and not state.is_fresh():
                state.reduced = _nothing

    @staticmethod
    def mark_stepped(states: Sequence[ParameterState]) -> None:
        """Record the gradients' versions at the end of a step, so that earlier edits no longer count as changes.

        Only the first gradient is tested for an edit, since clipping and optimizers edit either all or none.
        """
        first = next((state for state in states if state.status is REDUCED), None)
        if first is not None and not first.holds_result():
            for state in states:
                if state.status is REDUCED and (gradient := state.reduced()) is not None:
                    state.version = version_of(gradient)


def dense_gradients(states: Sequence[ParameterState]) -> list[torch.Tensor] | None:
    """The gradients, if each exists, is dense and holds memory. This usual case is quick to tell."""
    try:
        gradients = [state.parameter().grad for state in states]
        if all(map(torch.Tensor.data_ptr, gradients)):
            return gradients
        return gradients if all(each.data_ptr() or not each.numel() for each in gradients) else None
    except (AttributeError, TypeError, RuntimeError):  # no parameter, no gradient, or a sparse one
        return None
