"""What the compressors with error feedback have in common.

Such a compressor sends an approximation of each gradient, and adds the remainder to the next one. It is given one
bucket at a time. A round is one reduction of every bucket, so a new one begins when a parameter comes a second time.
"""

from __future__ import annotations

import abc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch

from horovod._core import Communicator, Reduction, refuse_capture


class Parameter(Protocol):
    """An object that identifies a parameter, and lives as long as the parameter does."""

    name: str


class ErrorFeedback(abc.ABC):
    """One optimizer's compressor. Replicas stay equal whatever each rank's remainders are."""

    def __init__(self) -> None:
        self._seen: set[int] = set()  # the ids of this round's parameters
        self._overflows: dict[torch.device, torch.Tensor] = {}  # whether this round has had an inf or a NaN there
        self._communicator: weakref.ref[Communicator] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments(), self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def _arguments(self) -> tuple[Any, ...]:
        return ()

    def state_dict(self) -> dict[str, Any]:
        """This rank's remainders, by parameter name. An elastic state keeps them with the optimizer."""
        self._drop_remainders_after_overflow()
        return self._export()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._overflows = {}
        self._import(state)

    def _reduce(
        self,
        communicator: Communicator,
        reduction: Reduction,
        parameters: Sequence[Parameter],
        gradients: Sequence[torch.Tensor],
        is_joined: bool,
    ) -> None:
        """Reduce one bucket's gradients in place. Call it from inside an operation."""
        if self._communicator is None or self._communicator() is not communicator:
            self._start_again()
            self._communicator = weakref.ref(communicator)
        is_first = self._begin_bucket(parameters)
        self._reduce_bucket(communicator, reduction, parameters, gradients, is_joined, is_first)

    def _start_again(self) -> None:
        """Drop the remainders, which may hold steps that an elastic reset has undone."""
        for remainder in self._remainders():
            remainder.zero_()
        self._seen.clear()

    def _begin_bucket(self, parameters: Sequence[Parameter]) -> bool:
        """Return whether the bucket is its round's first."""
        refuse_capture(f"Compression.{self!r}, which keeps state on the host,", "Use Compression.bf16, or none.")
        if not self._seen.isdisjoint(map(id, parameters)):
            self._seen.clear()
            self._drop_remainders_after_overflow()
        is_first = not self._seen
        self._seen.update(map(id, parameters))
        return is_first

    def _note_overflow(self, is_overflow: torch.Tensor) -> None:
        earlier = self._overflows.get(is_overflow.device)
        self._overflows[is_overflow.device] = is_overflow if earlier is None else earlier | is_overflow

    def _drop_remainders_after_overflow(self) -> None:
        """After an overflow a loss scaler skips the step, so nothing of that step may reach a later one."""
        overflows, self._overflows = self._overflows, {}
        for is_overflow in overflows.values():
            if not is_overflow.is_cpu or is_overflow:  # On a GPU, a mask costs less than a wait.
                for remainder in self._remainders():
                    remainder.masked_fill_(is_overflow.to(remainder.device), 0)

    @abc.abstractmethod
    def _reduce_bucket(
        self,
        communicator: Communicator,
        reduction: Reduction,
        parameters: Sequence[Parameter],
        gradients: Sequence[torch.Tensor],
        is_joined: bool,
        is_first: bool,
    ) -> None: ...

    @abc.abstractmethod
    def _remainders(self) -> Iterable[torch.Tensor]:
        """Those that are in use. The ones from load_state_dict() count only once their parameter has come."""

    @abc.abstractmethod
    def _export(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _import(self, state: dict[str, Any]) -> None: ...
