"""What this rank knows about each parameter's gradient, and every change to that knowledge.

[Note: The state of a gradient]
It is six fields, and only this file writes them. Gradients that move together, as those of a bucket do, share one
Record of them, so that a usual step changes each field once for the bucket. A change to some of a record's gradients
first gives each of those a record of its own.

    status        one of GradientState
    work          the operation of its bucket, from the submission until this rank has waited for it
    reduced_at    the process set's count of reductions just after its last one, or -1
    reduced       a weak reference to the tensor that this reduction left in `.grad`
    version       that tensor's version counter when it was last recorded; a higher one means an edit in place
    local_scale   the factor that turns the reduced gradient back into this rank's part, so that a second allreduce
                  counts it once; it is 1 for an Average in which every rank took part

    Event                                 Method            From            To
    autograd adds to the gradient         mark_local        any             LOCAL
    its bucket is submitted in the pass   mark_in_flight    LOCAL           IN_FLIGHT
    its bucket is withdrawn               end_flight        IN_FLIGHT       LOCAL
    a pass ends without reducing it       mark_left_local   LOCAL or IN_FLIGHT, and it stays so
    it is reduced                         mark_reduced      any             REDUCED
    the optimizer steps                   mark_stepped      any, and it stays so
    it is dropped, or a step abandoned    forget            any             UNSEEN
    the ranks change                      restart           IN_FLIGHT       LOCAL

step() first reduces what is still local. Apart from that, step() and zero_grad() change no status. They move the
optimizer's `cleared_at`, and a gradient is fresh while its `reduced_at` is later than that. So a REDUCED gradient that
is not fresh is stale: it is left from an earlier step.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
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
    shard_state: bool | str = False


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
    # Under Sum, the checksum of each result that was edited before another pass, by its number and its time.
    edited_sums: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)
    backward_line: str = ""
    discard_lines: tuple[str, str] = ("", "")  # the script's lines of the backward(), and of the discard
    refusal: str = ""  # why the next step must not be taken, as words that follow "Rank 1"

    @property
    def number(self) -> int:
        """Names the optimizer alike on every rank, by its first parameter."""
        return self.states[0].number if self.states else -1

    def is_due(self, more_passes: int = 0) -> bool:
        """Whether a backward pass should reduce the gradients, once `more_passes` further passes have ended."""
        return self.is_syncing and self.passes + more_passes >= self.options.passes_per_step


def _nothing() -> None:
    return None


_record_of, _parameter_of, _gradient_of = map(operator.attrgetter, ("record", "parameter", "grad"))
_dereference = operator.methodcaller("__call__") if sys.version_info < (3, 11) else operator.call


class Record:
    """The six fields for one or more gradients of one optimizer. The last two have an entry for each gradient."""

    __slots__ = ("count", "local_scale", "numbers", "reduced", "reduced_at", "states", "status", "versions", "work")

    def __init__(self, states: Sequence[ParameterState]) -> None:
        self.states, self.count = states, len(states)  # `count` leaves out those that have moved to another record.
        self.numbers = [state.number for state in states]
        self.status, self.reduced_at, self.local_scale = UNSEEN, -1, 1.0
        self.work: Operation | None = None
        self.reduced: list[Callable[[], torch.Tensor | None]] = [_nothing] * len(states)
        self.versions = [-1] * len(states)
        for index, state in enumerate(states):
            if state.record is not None:
                state.record.count -= 1
            state.record, state.index = self, index

    def members(self) -> list[ParameterState]:
        return [state for state in self.states if state.record is self]

    def is_fresh(self) -> bool:
        """Its first gradient may have left it and gone to another optimizer, so that one is not asked then."""
        first = self.states[0] if self.states[0].record is self else self.members()[0]
        return self.reduced_at > first.optimizer.cleared_at

    def is_untouched_result(self) -> bool:
        """Whether it is a bucket's, and every `.grad` is just as this step's reduction left it."""
        if self.status is not REDUCED or self.count == 1 or self.count < len(self.states) or not self.is_fresh():
            return False
        try:
            gradients = list(map(_gradient_of, map(_dereference, map(_parameter_of, self.states))))
            are_same = all(map(operator.is_, gradients, map(_dereference, self.reduced)))
            return are_same and list(map(version_of, gradients)) == self.versions
        except AttributeError:  # A gradient is None.
            return False


class ParameterState:
    """What this rank knows about one parameter and its gradient. See [Note: The state of a gradient]."""

    __slots__ = (
        "__weakref__", "dim_order", "guard", "hooks", "index", "name", "number", "optimizer", "parameter", "record",
        "steps",
    )  # fmt: skip

    def __init__(self, name: str, optimizer: TrackedOptimizer) -> None:
        self.name, self.optimizer = name, optimizer
        self.number = -1  # the same on every rank, once it is given
        self.parameter: Callable[[], Any] = _nothing  # a weak reference
        self.hooks: dict[Any, Any] = {}  # the handles of this package's hooks on the parameter
        self.guard: Any = None  # its hook that runs before autograd adds to the gradient, if it has one
        self.dim_order: tuple[int, ...] = ()  # set if the parameter is not contiguous, and is laid out alike everywhere
        self.steps = 0  # those since the last join() that another rank may have missed; see [Note: After join]
        self.record: Record = None  # type: ignore[assignment]
        self.index = 0  # in the record's lists
        Record([self])

    status: GradientState = property(operator.attrgetter("record.status"))  # type: ignore[assignment]
    work: Operation | None = property(operator.attrgetter("record.work"))  # type: ignore[assignment]
    reduced_at: int = property(operator.attrgetter("record.reduced_at"))  # type: ignore[assignment]
    local_scale: float = property(operator.attrgetter("record.local_scale"))  # type: ignore[assignment]

    @property
    def version(self) -> int:
        return self.record.versions[self.index]

    def reduced(self) -> torch.Tensor | None:
        return self.record.reduced[self.index]()

    def _own_record(self) -> Record:
        shared, index = self.record, self.index
        if len(shared.states) == 1:
            return shared
        own = Record([self])
        own.status, own.work = shared.status, shared.work
        own.reduced_at, own.local_scale = shared.reduced_at, shared.local_scale
        own.reduced, own.versions = [shared.reduced[index]], [shared.versions[index]]
        return own

    def hand_over(self, optimizer: TrackedOptimizer) -> None:
        self._own_record()
        self.optimizer = optimizer

    def restart(self) -> None:
        """Forget what was agreed with the last generation's ranks."""
        record = self._own_record()
        record.status = LOCAL if record.status is IN_FLIGHT else record.status
        record.reduced_at, record.work, self.steps = -1, None, 0

    def gradient(self) -> torch.Tensor | None:
        parameter = self.parameter()
        return None if parameter is None else parameter.grad

    def is_trained(self) -> bool:
        parameter = self.parameter()
        return parameter is not None and parameter.requires_grad

    def is_local(self) -> bool:
        return self.status is LOCAL or self.status is IN_FLIGHT

    def is_fresh(self) -> bool:
        """Whether it was reduced since its optimizer's last step() or zero_grad()."""
        return self.reduced_at > self.optimizer.cleared_at

    def holds_result(self, accumulations: int = 0) -> bool:
        """Whether nothing has changed the reduced gradient but this many additions by autograd."""
        gradient = self.gradient()
        if gradient is not None and gradient.requires_grad:  # create_graph=True makes autograd add out of place
            return True
        is_same = gradient is not None and gradient is self.reduced()
        return is_same and version_of(gradient) == self.version + accumulations  # type: ignore[arg-type]

    def holds_stale_result(self, accumulations: int = 0) -> bool:
        """Whether the gradient was stepped with and has not been cleared since."""
        is_same = (gradient := self.reduced()) is not None and gradient is self.gradient()
        return is_same and not self.is_fresh() and self.holds_result(accumulations)

    def note_early_edit(self) -> None:
        """See [Note: Early edits]."""
        self.optimizer.refusal = (
            f"edited the gradient of {self.name!r} before all of it was reduced, so clipping or unscaling saw only a "
            "part. That happens after fewer passes than backward_passes_per_step or than another rank makes, and to "
            "gradients that the script has assigned. Call optimizer.synchronize() on every rank before the edit. To "
            "edit this rank's own part on purpose, do so inside `with optimizer.no_sync():`."
        )

    def note_discard(self) -> None:
        optimizer = self.optimizer
        if self.reduced_at not in optimizer.discarded.values():
            optimizer.discard_lines = optimizer.backward_line, user_line()
        optimizer.discarded[self.number] = self.reduced_at
        self.record.reduced[self.index] = _nothing

    def scale_to_local_part(self) -> None:
        """Rescale a reduced gradient so that a second allreduce counts it once."""
        scale, gradient = self.local_scale, self.gradient()
        self.treat_as_own()
        if scale == 1 or gradient is None or not (gradient is self.reduced() or self.is_fresh()):
            return
        if gradient.requires_grad:
            with torch.enable_grad():
                self.parameter().grad = gradient * scale
        else:
            before = version_of(gradient)
            gradient.mul_(scale)
            self.record.versions[self.index] += version_of(gradient) - before  # so this does not count as an edit

    def treat_as_own(self) -> None:
        """The script has assigned the gradient, so it is this rank's part alone."""
        self.set_local_scale(1.0)

    def set_local_scale(self, scale: float) -> None:
        if scale != self.local_scale:
            self._own_record().local_scale = scale

    def forget_version(self) -> None:
        """A pass has added to the gradient and was cut short, so its version says nothing about edits."""
        self.record.versions[self.index] = -1

    def forget(self) -> None:
        record = self._own_record()
        record.status, record.local_scale, record.work = UNSEEN, 1.0, None

    def follow(self, gradient: torch.Tensor | None) -> None:
        """Record this tensor, at its present version, as the last reduced gradient."""
        self.record.reduced[self.index] = _nothing if gradient is None else weakref.ref(gradient)
        self.record.versions[self.index] = -1 if gradient is None else version_of(gradient)


def records_among(states: Iterable[ParameterState]) -> Collection[Record]:
    """The records of these gradients, in order. Each may hold other gradients too."""
    return dict.fromkeys(map(_record_of, states))


def _records_of_only(states: Collection[ParameterState]) -> Collection[Record]:
    """Return records that hold just these gradients, none of which may be listed twice."""
    counts = collections.Counter(map(_record_of, states))
    partial = {record for record, count in counts.items() if count < record.count}
    if not partial:
        return counts
    return dict.fromkeys(state._own_record() if state.record in partial else state.record for state in states)


def local_among(states: Collection[ParameterState]) -> list[ParameterState]:
    local = {record for record in records_among(states) if record.status is LOCAL or record.status is IN_FLIGHT}
    return list(itertools.compress(states, map(local.__contains__, map(_record_of, states)))) if local else []


def mark_local(states: Sequence[ParameterState]) -> None:
    """Autograd has added to these gradients, once for each time that a state is listed."""
    counts = collections.Counter(states)
    for record in _records_of_only(counts):
        record.status = LOCAL
        if not record.is_fresh():
            continue
        for state in record.members():
            if state.holds_result(counts[state]):
                record.versions[state.index] += counts[state]
            else:
                state.note_discard()


def mark_in_flight(states: Sequence[ParameterState], work: Operation) -> None:
    for record in _records_of_only(states):
        assert record.status is LOCAL, f"{record.states[0].name} is submitted, and this pass has not added to it"
        record.status, record.work = IN_FLIGHT, work


def end_flight(states: Sequence[ParameterState], work: Operation) -> None:
    """Their bucket has been waited for. One that was withdrawn leaves the gradients local."""
    assert work.done
    for record in records_among(states):
        if record.work is work:
            record.work = None
            record.status = LOCAL if record.status is IN_FLIGHT else record.status


def mark_reduced(
    states: Sequence[ParameterState], gradients: Sequence[torch.Tensor], reduction_count: int, local_scale: float
) -> None:
    """Record the results of one bucket's reduction."""
    assert len(states) == len(gradients) and reduction_count > 0
    record, work = states[0].record, states[0].work
    if record.count < len(states) or record.states != states:
        record = Record(states)
    record.reduced, record.versions = list(map(weakref.ref, gradients)), list(map(version_of, gradients))
    record.status, record.work = REDUCED, work
    record.reduced_at, record.local_scale = reduction_count, local_scale
    states[0].optimizer.reduced_at = reduction_count


def mark_left_local(states: Collection[ParameterState], accumulated_on_stale_grads: bool) -> None:
    """A pass has ended without reducing these gradients."""
    for record in _records_of_only(states):
        assert record.status is LOCAL or record.status is IN_FLIGHT or record.work is not None
        if not accumulated_on_stale_grads and not record.is_fresh():
            record.reduced = [_nothing] * len(record.states)
            continue
        for state in record.members():
            gradient = state.gradient()
            record.versions[state.index] = -1 if gradient is None or record.work else version_of(gradient)


def mark_stepped(states: Sequence[ParameterState]) -> None:
    """Record the gradients' versions at the end of a step, so that earlier edits no longer count as changes.

    Where a second allreduce would leave a gradient as it is, a missed edit costs only that, so one test is enough.
    """
    first = next((state for state in states if state.status is REDUCED), None)
    if first is None or (first.local_scale == 1 and first.holds_result()):
        return
    for record in _records_of_only(states):
        if record.status is REDUCED:
            pairs = zip(map(_dereference, record.reduced), record.versions, strict=True)
            record.versions = [version if gradient is None else version_of(gradient) for gradient, version in pairs]


def count_step(states: Iterable[ParameterState]) -> None:
    for state in states:
        state.steps += 1


def restart_step_counts(states: Iterable[ParameterState]) -> None:
    for state in states:
        state.steps = 0


def dense_gradients(states: Sequence[ParameterState]) -> list[torch.Tensor] | None:
    """The gradients, if each exists, is dense and holds memory. This usual case is quick to tell."""
    try:
        gradients = [state.parameter().grad for state in states]
        if all(map(torch.Tensor.data_ptr, gradients)):
            return gradients
        return gradients if all(gradient.data_ptr() or not gradient.numel() for gradient in gradients) else None
    except (AttributeError, TypeError, RuntimeError):  # no parameter, no gradient, or a sparse one
        return None
