"""Following the training data of a fit(), and taking it back to a position. Keras 2 and 3 iterate differently."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import logging
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from horovod._core import rank
from horovod._elastic.checkpoints import capture_random_state, restore_random_state
from horovod._keras.fitting.position import DataPosition, Position

_log = logging.getLogger(__name__)
_used_generators: weakref.WeakSet[Any] = weakref.WeakSet()


class TrainingData:
    """A resumed epoch begins with a placeholder step, because fit() fails in an epoch that has no step.

    `before_placeholder` is called before that step, with the last batch that was skipped, if there is one.
    """

    def __init__(self, source: Any, before_placeholder: Callable[[Any], None]) -> None:
        self._source, self._before_placeholder = source, before_placeholder
        self._position = DataPosition()
        self._target: DataPosition | None = None  # where the next iterator is to stand
        self._resumed_epoch: Position | None = None
        self._last_skipped: Any = None
        # After a reset, a generator from before it has already given out the batches that were trained on.
        self._starts_again = not (inspect.isgenerator(source) and source in _used_generators)

    @property
    def steps(self) -> int | None:
        raise NotImplementedError

    def position(self, is_epoch_over: bool) -> DataPosition:
        is_finished = is_epoch_over and self._target is None and self._is_iterator_finished()
        return dataclasses.replace(self._position, is_finished=is_finished)

    def count(self, batches: int) -> None:
        if inspect.isgenerator(self._source):
            _used_generators.add(self._source)
        self._position.batches_read += batches

    def continue_at(self, position: Position, is_same_epoch: bool) -> None:
        """Call this before the first epoch."""
        data = position.data
        self._resumed_epoch = position if is_same_epoch else None
        self._target = None if data.is_finished else data
        self._position = dataclasses.replace(data)
        is_begun_again = self._target is not None and self._has_begun(data)
        if hasattr(self._source, "element_spec"):  # a tf.data.Dataset
            for _ in range(data.iterators - is_begun_again):
                iter(self._source)

    def _has_begun(self, data: DataPosition) -> bool:
        """Whether the present iterator is among the `iterators` of this position."""
        return True

    def _is_iterator_finished(self) -> bool:
        raise NotImplementedError

    def _skip(self, iterator: Iterator[Any], target: DataPosition, batches_per_item: int = 1) -> None:
        if not target.batches_read or not self._starts_again:
            return
        if rank() == 0:
            _log.warning("fit() reads past the %d batches of its data that it has trained on", target.batches_read)
        restore_random_state(target.random_at_first_batch)
        for item in itertools.islice(iterator, math.ceil(target.batches_read / batches_per_item)):
            self._last_skipped = item

    def _announce_placeholder(self) -> None:
        batch, self._last_skipped = self._last_skipped, None
        self._before_placeholder(batch)


class Keras3Data(TrainingData):
    """It follows an EpochIterator, which gives fit() the numbers of a step together with an iterator over batches."""

    def attach(self, epochs: Any, backend: str, patches: contextlib.ExitStack) -> None:
        self._epochs, self._adapter, self._backend = epochs, epochs.data_adapter, backend
        self._get_iterator, self._enumerate = epochs._get_iterator, epochs._enumerate_iterator
        patches.enter_context(patch.object(epochs, "_get_iterator", self._create_iterator))
        patches.enter_context(patch.object(epochs, "_enumerate_iterator", self._steps_of_epoch))

    @property
    def steps(self) -> int | None:
        return self._epochs.num_batches

    def position(self, is_epoch_over: bool) -> DataPosition:
        return dataclasses.replace(super().position(is_epoch_over), seed=self._seed())

    def continue_at(self, position: Position, is_same_epoch: bool) -> None:
        super().continue_at(position, is_same_epoch)
        self._set_seed(position.data.seed)

    def _has_begun(self, data: DataPosition) -> bool:
        """On other back ends than TensorFlow, an iterator over a tf.data.Dataset begins with its first batch."""
        return self._backend == "tensorflow" or data.batches_read > 0

    def count(self, batches: int) -> None:
        if not self._has_begun(self._position):
            self._position.iterators += 1
        super().count(batches)

    def _is_iterator_finished(self) -> bool:
        return self._epochs.steps_per_epoch is None or self._epochs._current_iterator is None

    def _seed(self) -> int | None:
        return getattr(self._adapter, "_epoch", None)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None and self._seed() is not None:
            self._adapter._epoch = seed

    def _create_iterator(self) -> Any:
        target, self._target = self._target, None
        if target is None:
            self._position = DataPosition(iterators=self._position.iterators, random_at_creation=capture_random_state())
            self._position.iterators += self._has_begun(self._position)
            return self._get_iterator()
        present = capture_random_state()
        self._set_seed(target.seed_at_first_batch)
        restore_random_state(target.random_at_creation)
        iterator = iter(self._get_iterator())
        self._skip(iterator, target, self._batches_per_item())
        self._set_seed(target.seed)
        restore_random_state(present)
        return iterator

    def _batches_per_item(self) -> int:
        stacks = (
            self._backend == "jax" and "super_batch" in inspect.signature(self._adapter.get_jax_iterator).parameters
        )
        return self._epochs.steps_per_execution if stacks else 1

    def _steps_of_epoch(self) -> Iterator[tuple[Any, ...]]:
        resumed, self._resumed_epoch = self._resumed_epoch, None
        trained = resumed.batches if resumed else 0
        placeholder = 0, 0, itertools.repeat(None)
        if resumed and resumed.is_epoch_over:
            self._announce_placeholder()
            yield placeholder
            return
        read_in_earlier_epochs = self._target.batches_read - trained if self._target else 0
        steps = self._enumerate()
        first = list(itertools.islice(steps, 1))  # This creates the iterator.
        self._epochs._steps_seen += read_in_earlier_epochs
        if resumed:
            self._announce_placeholder()
            yield placeholder
        if not self._position.batches_read:
            self._position.seed_at_first_batch = self._seed()
            self._position.random_at_first_batch = capture_random_state()
        for step in itertools.chain(first, steps):
            if step[0] >= trained:
                yield step


class Keras2Data(TrainingData):
    """It follows a DataHandler, which gives fit() an iterator for each epoch, and the numbers of the steps."""

    def attach(self, handler: Any, patches: contextlib.ExitStack) -> None:
        self._handler, self._iterator = handler, None
        self._enumerate, self._steps = handler.enumerate_epochs, handler.steps
        patches.enter_context(patch.object(handler, "enumerate_epochs", self._epochs))
        patches.enter_context(patch.object(handler, "steps", self._steps_of_epoch))

    @property
    def steps(self) -> int | None:
        return self._handler.inferred_steps

    def _is_iterator_finished(self) -> bool:
        return self._handler._adapter.should_recreate_iterator()

    def _epochs(self) -> Iterator[tuple[int, Any]]:
        for epoch, iterator in self._enumerate():
            if iterator is not self._iterator and self._target is None:
                self._position = DataPosition(iterators=self._position.iterators + 1)
            self._iterator = iterator
            yield epoch, iterator

    def continue_at(self, position: Position, is_same_epoch: bool) -> None:
        """The placeholder's epoch has an iterator too, which stands for the one that was finished."""
        if is_same_epoch and position.data.is_finished:
            data = dataclasses.replace(position.data, iterators=position.data.iterators - 1)
            position = dataclasses.replace(position, data=data)
        super().continue_at(position, is_same_epoch)

    def _steps_of_epoch(self) -> Iterator[int]:
        resumed, self._resumed_epoch = self._resumed_epoch, None
        target, self._target = self._target, None
        if target is not None and self._iterator is not None:
            present = capture_random_state()
            self._skip(self._iterator, target)
            restore_random_state(present)
        if resumed:
            self._announce_placeholder()
            yield 0
            if resumed.is_epoch_over:
                return
            self._handler._initial_step = resumed.batches
        if not self._position.batches_read:
            self._position.random_at_first_batch = capture_random_state()
        yield from self._steps()
