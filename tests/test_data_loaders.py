"""horovod.data."""

import subprocess
import sys
import threading

import pytest

from horovod.data import AsyncDataLoaderMixin, BaseDataLoader
from waiting import wait_until


class Numbers(BaseDataLoader):
    def __init__(self, numbers):
        self.numbers, self.read, self.threads = numbers, 0, set()

    def __len__(self):
        return len(self.numbers)

    def _iterate(self):
        for number in self.numbers:
            self.read += 1
            self.threads.add(threading.current_thread())
            yield None if number is None else 12 // number

    def _process_batch(self, batch):
        return batch and -batch


class AsyncNumbers(AsyncDataLoaderMixin, Numbers):
    pass


@pytest.mark.parametrize("room", [0, 1, 64])
def test_every_epoch_has_the_batches_of_the_plain_loader(room):
    loader = AsyncNumbers(async_loader_queue_size=room, numbers=[1, None, 3])
    assert [list(loader) for _ in range(3)] == [list(Numbers([1, None, 3]))] * 3 == [[-12, None, -4]] * 3
    assert len(loader) == 3 and (loader.threads == {threading.current_thread()}) == (room == 0)
    loader.close_async_loader()
    assert not any(thread.is_alive() for thread in loader.threads - {threading.current_thread()})


def test_the_thread_reads_ahead_only_as_far_as_its_queue_and_starts_afresh_after_a_close():
    loader = AsyncNumbers(2, numbers=[1, 2, 3, 4, 6, 12])
    assert next(iter(loader)) == -12
    wait_until(lambda: loader.read == 4)
    loader.close_async_loader()
    assert loader.read == 4 and next(iter(loader)) == -12
    loader.close_async_loader()


def test_an_error_reaches_the_loop_in_every_epoch():
    loader = AsyncNumbers(numbers=[1, 0])
    for _ in range(2):
        batches = iter(loader)
        assert next(batches) == -12
        with pytest.raises(ZeroDivisionError):
            next(batches)


def test_the_thread_of_a_loader_that_is_never_closed_ends_before_python_does():
    script = """
import atexit, threading
from horovod.data import AsyncDataLoaderMixin, BaseDataLoader

class Loader(AsyncDataLoaderMixin, BaseDataLoader):
    def _iterate(self):
        return range(3)

atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))
print([batch for batch in Loader()])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[0, 1, 2]\n['MainThread']\n"
