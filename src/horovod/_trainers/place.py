"""A rank's place in its data.

[Note: Finding the place again]
A loader cannot be asked where it is. So a rank notes the random state at the moments that decide what comes next: when
the epoch began, when the pass over the loader began, and before the first and the last two batches. Two are needed,
since both frameworks may load one batch ahead. A resumed rank makes the pass again up to its place, with each of those
states at its moment. A digest of the last batch, or of all batches of a stream, then shows whether it has arrived.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash

from horovod._trainers import loaders as loading
from horovod._trainers.records import Pieces, Record, random_pieces, restore_random
from horovod._trainers.values import as_bytes, is_plain, pack, spread_over

_LOADED_AGAIN = 3  # The first of these batches begins the pass, and the other two have their own random state.
_HASHED_ELEMENTS, _HASHED_ITEMS = 4096, 256
_HASHED_VALUES, _DEEPEST = 2**14, 8


class DataPlace:
    """See [Note: Finding the place again]."""

    def __init__(self) -> None:
        self.batches = 0  # that this pass has given
        self._pieces: Pieces = {}
        self._loaders: Sequence[Any] = ()
        self._digest = 0
        self._is_first_pass = self._is_stream = False
        self._is_comparable = True  # The latest batch had something to hash.

    def pieces(self) -> Pieces:
        return self._pieces | {"data/place": pack((self.batches, self._digest, self._is_first_pass))}

    def note_epoch_start(self) -> None:
        self._pieces |= random_pieces("data/epoch")

    def note_epoch_end(self) -> None:
        self._pieces["data/samplers at the end"] = pack(loading.sampler_state(self._loaders))

    def note_pass(self, loaders: Sequence[Any]) -> None:
        """Call this just before iter() is called on the loaders."""
        self._is_first_pass = list(map(id, loaders)) != list(map(id, self._loaders))
        self._loaders, self._is_stream = list(loaders), any(map(loading.is_stream, loaders))
        self.batches = self._digest = 0
        self._pieces |= random_pieces("data/pass") | {"data/samplers": pack(loading.sampler_state(loaders))}

    def fetch(self, take: Callable[[], Any]) -> Any:
        number = self.batches + 1
        before = random_pieces(f"data/batch {number % 2}")
        if number == 1:
            before |= random_pieces("data/first batch")
        batch = take()
        digest = xxhash.xxh3_64(seed=self._digest if self._is_stream else 0)
        self._is_comparable = False
        for data in itertools.islice(_contents_of(batch, _DEEPEST), _HASHED_VALUES):
            digest.update(data)
            self._is_comparable = True
        self.batches, self._digest = number, digest.intdigest()
        self._pieces |= before
        return batch

    def return_to_epoch_end(self, record: Record, loaders: Sequence[Any]) -> None:
        loading.start_persistent_workers(loaders)
        loading.restore_sampler_state(loaders, record["data/samplers at the end"])
        self._loaders = list(loaders)

    def return_to(self, record: Record, loaders: Sequence[Any], begin_pass: Callable[[], Callable[[], Any]]) -> bool:
        """Say whether the batches are provably the same. `begin_pass` returns a function that takes the next."""
        batches, digest, is_first_pass = record["data/place"]
        if not is_first_pass:
            loading.start_persistent_workers(loaders)
        loading.restore_sampler_state(loaders, record["data/samplers"])
        restore_random(record, "data/pass")
        self.note_pass(loaders)
        skipped = max(batches - _LOADED_AGAIN, 0) if loading.can_skip_without_loading(loaders) else 0
        with loading.skipping(loaders[0], skipped), contextlib.suppress(StopIteration):
            take, self.batches = begin_pass(), skipped
            for number in range(skipped + 1, batches + 1):
                if number == skipped + 1:
                    restore_random(record, "data/first batch")
                elif number >= batches - 1:
                    restore_random(record, f"data/batch {number % 2}")
                self.fetch(take)
        self._pieces = {name: pack(value) for name, value in record.items() if name.startswith("data/")}
        self._is_first_pass = is_first_pass
        is_known = self._is_comparable or loading.has_known_order(loaders)
        return is_known and (self.batches, self._digest) == (batches, digest)


def limits_of(loaders: Sequence[Any]) -> Iterator[str]:
    """Yield what may keep a job with these loaders from resuming exactly."""
    if any(map(loading.is_stream, loaders)):
        yield (
            "the training data is a stream with no position. A resume reads it again from the start of the epoch, and "
            "is refused unless it gives the same batches"
        )
    elif not loading.has_known_order(loaders):
        yield (
            "the order of the rows comes from the script's own sampler or loader, or from several loaders. A resume in "
            "the middle of an epoch is refused unless that order comes again"
        )
    if any(map(loading.has_persistent_workers, loaders)):
        yield "the loader has persistent workers, whose random numbers do not come again after the first epoch"


def _contents_of(value: Any, depth: int) -> Iterator[bytes]:
    """Yield samples of the values in a batch, which may be an object of any class."""
    if isinstance(value, torch.Tensor):
        plain = value.detach().as_subclass(torch.Tensor)
        if is_plain(plain):
            yield as_bytes(spread_over(plain.contiguous(), _HASHED_ELEMENTS)).cpu().numpy().tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif type(value).__module__ == "numpy" and hasattr(value, "flat") and not value.dtype.hasobject:
        yield value.flat[:: max(value.size // _HASHED_ELEMENTS, 1)].tobytes()
    elif depth:
        for item in itertools.islice(_members_of(value), _HASHED_ITEMS):
            yield from _contents_of(item, depth - 1)


def _members_of(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping | list | tuple):
        return value.values() if isinstance(value, Mapping) else value
    if callable(value):  # A class, a function or a module is no data.
        return ()
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return [getattr(value, name, None) for name in names]
