"""How far a fit() has come."""

from __future__ import annotations

import dataclasses
from typing import Any

RandomState = dict[str, Any]


@dataclasses.dataclass
class DataPosition:
    """The place in the present iterator over the training data, which may last for several epochs."""

    batches_read: int = 0
    iterators: int = 0  # how many this fit() has begun, since a tf.data shuffle depends on that
    is_finished: bool = False  # The next epoch has an iterator of its own.
    seed: int | None = None  # Keras 3 shuffles by a count of epochs. This is its present value.
    seed_at_first_batch: int | None = None
    random_at_creation: RandomState | None = None
    random_at_first_batch: RandomState | None = None


@dataclasses.dataclass
class Position:
    epoch: int  # as Keras numbers it
    state_epoch: str | None  # the description of state.epoch during the epoch, if the state has that value
    steps: int | None  # that the fit() plans for an epoch
    batches: int = 0  # that this epoch has trained on
    is_epoch_over: bool = False
    is_last_epoch: bool = False
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the last batch
    data: DataPosition = dataclasses.field(default_factory=DataPosition)
    random: RandomState | None = None
    metrics: list[Any] | None = None  # the values of their variables

    def without_own_values(self) -> Position:
        """Return the part that another rank can use."""
        data = dataclasses.replace(self.data, random_at_creation=None, random_at_first_batch=None)
        return dataclasses.replace(self, data=data, random=None, metrics=None)

    def is_same_batch(self, other: Position) -> bool:
        names = "epoch", "state_epoch", "batches", "is_epoch_over"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def to_dict(self) -> dict[str, Any]:
        """A checkpoint holds a dict without pickling it."""
        return vars(self) | {"data": vars(self.data)}

    @staticmethod
    def from_dict(values: dict[str, Any]) -> Position:
        return dataclasses.replace(Position(**values), data=DataPosition(**values["data"]))
