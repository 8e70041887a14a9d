"""ElasticSampler, which divides the rest of an epoch among the current ranks."""

from __future__ import annotations

import operator
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch.utils.data

from horovod._core import is_initialized, rank, session, size
from horovod._counts import whole_count
from horovod._elastic.checkpoints import SeededIndex, repeat_restore_of_random_state
from horovod._errors import ArgumentError

__all__ = ["ElasticSampler"]


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Like DistributedSampler, but after a reset it shares out only the samples that were not yet trained.

    Put it in the TorchState, call record_batch() after each batch, and set_epoch() before or after each epoch.
    Samples are assigned to the ranks in turn, so one number describes the progress of all ranks, and each rank tracks
    it without communicating.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        if not isinstance(dataset, Sized):
            raise ArgumentError(f"ElasticSampler needs a dataset with a length; a {type(dataset).__name__} has none.")
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = 0
        self.processed_num = self._loaded_num = 0  # by all ranks, in this epoch
        self._shuffled: tuple[tuple[int, int], list[int]] | None = None
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch. The epoch that a reset or a load has just interrupted is resumed instead."""
        if not (self._is_resuming and epoch == self.epoch):
            self.epoch, self.processed_num = epoch, 0
            self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count the next `batch_size` samples of every rank as trained. `batch_idx` is ignored."""
        count = whole_count(batch_size, "batch_size") * self.num_replicas
        self.processed_num, self._is_resuming = min(self.processed_num + count, self._length), False

    def get_indices(self, batch_idx: int, batch_size: int) -> list[int]:
        """The samples of one of this rank's batches, numbered from the last reset."""
        return self._samples_at(self._share()[batch_idx * batch_size :][:batch_size])

    def record_indices(self, indices: Iterable[int]) -> None:
        """record_batch() for the batch that holds `indices`, which must be this rank's next."""
        if not (given := list(map(operator.index, indices))):
            return
        trained = -((self._start - self.processed_num) // self.num_replicas)
        if set(given) != set(self._samples_at(self._share()[trained:][: len(given)])):
            raise ArgumentError(
                "record_indices() got samples that are not this rank's next ones, so the other ranks cannot know of "
                "them. Record whole batches, in the sampler's order."
            )
        self.record_batch(0, len(given))

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume what any rank has saved, in a job of any size."""
        try:
            epoch, processed = state_dict["epoch"], operator.index(state_dict["processed_num"])
        except (KeyError, TypeError) as error:
            raise ArgumentError("A sampler's state needs an epoch and a processed_num, from state_dict().") from error
        if processed < 0:
            raise ArgumentError(f"A sampler's processed_num cannot be negative, and is {processed}.")
        self.epoch, self.processed_num = epoch, processed
        self._loaded_num = processed  # reset() cuts the other to the length of a data set that may have shrunk.
        self.reset()

    def reset(self) -> None:
        """Share the untrained samples among the present ranks."""
        self.num_replicas, self.rank, self._length = size(), rank(), len(self.dataset)
        self._start = self.processed_num = min(self.processed_num, self._length)
        self.num_samples = -((self._start - self._length) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas
        self._is_resuming = True

    @property
    def remaining_indices(self) -> list[int]:
        """The samples of all ranks that were still untrained at the last reset."""
        return list(self._order()[self._start :])

    def __iter__(self) -> Iterator[int]:
        self._is_resuming = False
        positions = self._share()
        samples: Iterable[int] = self._samples_at(positions)
        if is_initialized() and session.current().settings.checkpoint_dir is not None:
            epoch = self.seed, self.epoch
            seeds = (hash((torch.initial_seed(), *epoch, position)) for position in positions)
            samples = map(SeededIndex, samples, seeds)
        return self._lazily(samples, is_mid_epoch=self._start > 0)

    @staticmethod
    def _lazily(samples: Iterable[int], is_mid_epoch: bool) -> Iterator[int]:
        """A DataLoader asks for the first sample only after it has drawn its seed."""
        if is_mid_epoch:
            repeat_restore_of_random_state()
        yield from samples

    def __len__(self) -> int:
        return self.num_samples

    def _share(self) -> range:
        return range(self._start + self.rank, self._start + self.total_size, self.num_replicas)

    def _samples_at(self, positions: range) -> list[int]:
        order = self._order()
        return [order[position % self._length] for position in positions]  # past the end is padding

    def _order(self) -> Sequence[int]:
        if not self.shuffle:
            return range(self._length)
        key = self.seed + self.epoch, self._length
        if self._shuffled is None or self._shuffled[0] != key:  # cached: shuffling a million samples takes 1 s
            random.Random(key[0]).shuffle(order := list(range(self._length)))
            self._shuffled = key, order
        return self._shuffled[1]
