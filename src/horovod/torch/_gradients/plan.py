"""What the ranks have agreed about their parameters: shapes and options, buckets, and numbered plans."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import torch

from horovod._control.health import SHARED_MEMORY
from horovod._core import FUSE_BELOW, Communicator, PlainTensors, differences, is_plain_memory
from horovod._errors import MismatchError
from horovod._torch_private import matcher_of
from horovod.torch._compressors import ErrorFeedback, Int4, Int8, PowerSGD
from horovod.torch._gradients.autotune import Autotuner
from horovod.torch._gradients.state import ParameterState, dense_gradients

Form = tuple[torch.Size, torch.dtype, torch.device]

_BUCKETS = 8  # for a model between the bounds below. All but the last can be reduced during the pass.
_LEAST_BYTES = 2**20
_MOST_BYTES, _MOST_BYTES_ON_GPU = 2**22, 2**25
_POWERSGD_BUCKETS = 4
_MOST_PLANS = 64
_dtype_of, _requires_grad = operator.attrgetter("dtype"), operator.attrgetter("requires_grad")


class Bucket:
    """Gradients of one optimizer and one device that are reduced together."""

    def __init__(self, number: int, states: list[ParameterState]) -> None:
        self.number, self.states = number, states
        self.device: torch.device = states[0].parameter().device
        self._forms = self._present_forms()
        self._are_as_before: Callable[..., bool] | None = None  # recognizes gradients like the last usual ones
        self._nbytes = 0  # of those
        self.members = frozenset(states)
        self.expected = len(states)  # the accumulations that a pass makes, if the bucket is reduced while it goes on

    def _present_forms(self) -> tuple[tuple[torch.dtype, ...], tuple[int, ...], set[int]] | None:
        parameters = [state.parameter() for state in self.states]
        if any(parameter is None for parameter in parameters):
            return None
        dtypes = [getattr(parameter, "grad_dtype", None) or parameter.dtype for parameter in parameters]
        return (
            tuple(dtypes),
            tuple([parameter.numel() for parameter in parameters]),
            {parameter.get_device() for parameter in parameters},
        )

    def has_changed(self) -> bool:
        return self._forms != self._present_forms()

    def planned_gradients(self) -> list[torch.Tensor] | None:
        """The gradients, if all are there with the sizes, dtypes and device that were agreed, and have no graph."""
        if self._forms is None:
            return None
        with contextlib.suppress(AttributeError):  # a parameter has been freed
            if self._are_as_before is not None and self._are_as_before(
                *(found := [s.parameter().grad for s in self.states])
            ):
                return PlainTensors(found, *self._forms[:2], self._nbytes)
        if (gradients := dense_gradients(self.states)) is None or any(map(_requires_grad, gradients)):
            return None
        sizes, devices = map(torch.Tensor.numel, gradients), map(torch.Tensor.get_device, gradients)
        if (tuple(map(_dtype_of, gradients)), tuple(sizes), set(devices)) != self._forms:
            return None
        self._are_as_before = matcher_of(gradients) if all(map(is_plain_memory, gradients)) else None
        self._nbytes = sum(gradient.nbytes for gradient in gradients)
        return gradients


@dataclasses.dataclass(frozen=True)
class BucketPlan:
    """A set of gradients that every rank has produced together before, so that its number can stand for them."""

    number: int
    states: Sequence[ParameterState]
    buckets: Sequence[Bucket]

    def planned_gradients(self) -> list[list[torch.Tensor]] | None:
        gradients = [bucket.planned_gradients() for bucket in self.buckets]
        return None if None in gradients else gradients  # type: ignore[return-value]


NOTHING_LOCAL = BucketPlan(0, (), ())


class BucketLayout:
    """One generation's agreement. It changes only inside a collective, so it is the same on every rank."""

    def __init__(self, states: dict[int, ParameterState], ranks: Sequence[int], autotuner: Autotuner) -> None:
        self._states, self._ranks, self.autotuner = states, ranks, autotuner
        self._plan_numbers = itertools.count(1)
        self._bucket_bytes = 0  # chosen with the first buckets
        self.version = 0
        self.forget()

    def forget(self) -> None:
        """Compare and lay out every parameter anew, when it is next reduced."""
        self.verified: dict[int, Form] = {}
        self._plans = {frozenset[ParameterState](): NOTHING_LOCAL}
        self.overlap_buckets: list[Bucket] = []  # each parameter is in one, in the order of the pass that first had it
        self.buckets_for = functools.lru_cache(maxsize=16)(self._buckets_for)
        self.version += 1

    def has_changed(self) -> bool:
        """Whether a parameter has been resized, cast or moved on this rank since the ranks compared it."""
        states = self._states
        return any(_form(states[n].parameter()) != form for n, form in self.verified.items() if n in states)

    def plan_for(self, states: Sequence[ParameterState]) -> BucketPlan | None:
        return self._plans.get(frozenset(states))

    def add_plan(self, numbers: tuple[int, ...]) -> None:
        states = [self._states[number] for number in numbers]
        if frozenset(states) not in self._plans:
            if len(self._plans) > _MOST_PLANS:
                self._plans = {frozenset(): NOTHING_LOCAL}
            self._plans[frozenset(states)] = BucketPlan(next(self._plan_numbers), states, self.buckets_for(numbers))

    def _buckets_for(self, numbers: tuple[int, ...]) -> list[Bucket]:
        return [Bucket(-1, states) for states in _split([self._states[n] for n in numbers], self._bucket_bytes)]

    def verify(self, communicator: Communicator, dense: Sequence[int], others: Sequence[int]) -> None:
        """A collective. Check that parameters seen for the first time are alike on all ranks, and bucket them."""
        if not (new := [number for number in dict.fromkeys((*dense, *others)) if number not in self.verified]):
            return
        states = [self._states.get(number) for number in new]
        answers = communicator.allgather_object([(self._describe(state), _dim_order(state)) for state in states])
        faults = []
        for _, state, versions in sorted(zip(new, states, zip(*answers, strict=True), strict=True)):
            descriptions, orders = zip(*versions, strict=True)
            if state is not None and descriptions.count(descriptions[0]) == len(descriptions):
                state.dim_order = orders[0] if len(set(orders)) == 1 else ()
                continue
            name = next(description["the name"] for description in descriptions if description)
            sides = [(description, [rank]) for rank, description in zip(self._ranks, descriptions, strict=True)]
            faults.append(f"At {name!r}, {differences(sides, most=2)}.")
        if faults:
            raise MismatchError(
                f"The ranks' models differ in {len(faults)} parameters. {' '.join(faults[:4])} Every rank must build "
                "the same model, and wrap the same optimizers in the same order with the same options."
            )
        unplaced = [self._states[number] for number in dense if number not in self.verified]
        self.verified |= {number: _form(self._states[number].parameter()) for number in new}
        if not self.overlap_buckets:
            chosen = self.autotuner.choice.bucket_bytes
            self._bucket_bytes = _suitable_bytes(unplaced, communicator) if chosen is None else chosen
        for members in _split(unplaced, self._bucket_bytes):
            self.overlap_buckets.append(Bucket(len(self.overlap_buckets), members))
        self.version += 1

    def _describe(self, state: ParameterState | None) -> dict[str, str]:
        if state is None or (parameter := state.parameter()) is None:
            return {}
        options, compression = state.optimizer.options, state.optimizer.options.compression
        named = getattr(compression, "__name__", type(compression).__name__)
        return {
            "the name": state.name,
            "the shape": "not known yet" if torch.nn.parameter.is_lazy(parameter) else str(list(parameter.shape)),
            "the dtype": str(parameter.dtype),
            "the device": parameter.device.type,
            "the op": options.op.name,
            "the compression": repr(compression) if isinstance(compression, ErrorFeedback) else named,
            "gradient_predivide_factor": str(options.predivide),
            "sparse_as_dense": str(options.sparse_as_dense),
            "shard_state": str(options.shard_state),
            "the fusion threshold": str(self.autotuner.choice.bucket_bytes),
            "autotuning": "on" if self.autotuner.is_running else "off",
            "the grouping": str((options.group_count, options.group_of.get(id(parameter)))),
        }


def _form(parameter: torch.Tensor) -> Form:
    return parameter.shape, parameter.dtype, parameter.device


def _dim_order(state: ParameterState | None) -> tuple[int, ...]:
    parameter = None if state is None else state.parameter()
    if parameter is None or torch.nn.parameter.is_lazy(parameter) or parameter.is_sparse or parameter.is_contiguous():
        return ()
    return tuple(sorted(range(parameter.ndim), key=lambda dim: -parameter.stride()[dim]))


def _suitable_bytes(states: Sequence[ParameterState], communicator: Communicator) -> int:
    """The size of a bucket follows from sizes and not from times, so that every run adds in the same order."""
    parameters = [state.parameter() for state in states]
    is_on_cpu = all(parameter.is_cpu for parameter in parameters)
    if is_on_cpu and communicator.path == SHARED_MEMORY:  # a smaller one would cost more to start than to send
        return _MOST_BYTES
    part = sum(parameter.nbytes for parameter in parameters) // _BUCKETS
    return max(_LEAST_BYTES, min(_MOST_BYTES if is_on_cpu else _MOST_BYTES_ON_GPU, part))


def _split(states: Sequence[ParameterState], bucket_bytes: int) -> Iterator[list[ParameterState]]:
    """Cut parameters into runs of one optimizer, one device and about `bucket_bytes`, keeping their order."""
    kinds: dict[object, list[ParameterState]] = {}
    for state in states:
        parameter = state.parameter()
        group = state.optimizer.options.group_of.get(id(parameter))
        kinds.setdefault((state.optimizer, parameter.device, group), []).append(state)
    for members in kinds.values():
        options = members[0].optimizer.options
        if id(members[0].parameter()) in options.group_of:
            yield members
        elif isinstance(options.compression, PowerSGD) and not options.group_count:
            # Its factors are so small that a round trip for each usual bucket would cost more than it hides.
            total = sum(state.parameter().nbytes for state in members)
            yield from _by_size(members, max(bucket_bytes, total // _POWERSGD_BUCKETS), small_below=0)
        elif options.group_count:
            length = -(-len(members) // options.group_count)
            yield from (members[start : start + length] for start in range(0, len(members), length))
        elif isinstance(options.compression, Int8 | Int4):
            yield from _by_size(members, bucket_bytes * torch.float32.itemsize)  # The size counts what is sent.
        else:
            yield from _by_size(members, bucket_bytes)


def _by_size(
    states: list[ParameterState], bucket_bytes: int, small_below: int = FUSE_BELOW
) -> Iterator[list[ParameterState]]:
    """Small tensors fill buckets of their own. Beside large ones, a few would cost each bucket another transfer."""
    filling: dict[bool, tuple[list[ParameterState], int]] = {}
    for state in states:
        nbytes = state.parameter().nbytes
        is_small = nbytes < small_below
        run, used = filling.pop(is_small, ([], 0))
        run.append(state)
        if used + nbytes >= bucket_bytes:
            yield run
        else:
            filling[is_small] = run, used + nbytes
    yield from (run for run, _ in filling.values())
