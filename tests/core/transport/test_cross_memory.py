"""A pair's large allgather and reducescatter, which read from the peer's own memory where the kernel allows it."""

import ctypes
import mmap
import os
import shutil
import subprocess
import sys

import pytest
import torch

import horovod.torch as hvd
from horovod._core import engine_of
from horovod._core.transport import CPU
from ranks import HOROVODRUN, SHM2, on_ranks, run_script

_MEMFD_SECRET = 447  # the number of the system call


def transport():
    return engine_of(hvd.global_process_set).communicator.transport(CPU)


def part(rank, length, dtype=torch.float32):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank)).to(dtype)


@on_ranks(SHM2)
@pytest.mark.parametrize("reads_directly", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_ways_give_the_bits_of_one_process(reads_directly, dtype):
    hvd.barrier()
    me, pair, unit = hvd.rank(), transport(), 2**19 // dtype.itemsize
    was_usable = pair._cross_memory.is_usable
    pair._cross_memory.is_usable &= reads_directly
    for counts in ([unit, unit], [unit - 1, 1], [0, 2 * unit + 1], [5 * unit - 3, 0], [4 * unit, 3 * unit + 17]):
        expected = torch.cat([part(rank, count, dtype) for rank, count in enumerate(counts)])
        pair.allgather(part(me, counts[me], dtype), gathered := torch.zeros_like(expected), counts)
        in_place = torch.zeros_like(expected)
        pair.allgather(in_place.split(counts)[me].copy_(part(me, counts[me], dtype)), in_place, counts)
        assert torch.equal(gathered, expected) and torch.equal(in_place, expected)

        first, second = (part(rank, sum(counts), dtype).split(counts)[me].float() for rank in range(2))
        source, mean = part(me, sum(counts), dtype), torch.zeros(counts[me], dtype=dtype)
        pair.reducescatter(source, mean, counts, hvd.Sum, 2)
        assert torch.equal(mean, ((first + second) / 2).to(dtype))
        assert torch.equal(source, part(me, sum(counts), dtype))
    pair._cross_memory.is_usable = was_usable


@on_ranks(SHM2)
@pytest.mark.parametrize("collective", ["allgather", "reducescatter"])
def test_memory_that_the_kernel_will_not_share_goes_through_the_slots(collective):
    """Like a device driver's pages, those of memfd_secret() cannot be read from another process."""
    length, descriptor = 2**18, ctypes.CDLL(None).syscall(_MEMFD_SECRET, 0)
    if descriptor < 0:
        pytest.skip("this kernel has no memfd_secret()")
    os.ftruncate(descriptor, 4 * length)
    secret = torch.frombuffer(mmap.mmap(descriptor, 4 * length), dtype=torch.float32)
    os.close(descriptor)
    source, parts = (secret if hvd.rank() else torch.empty(length)), [part(rank, length) for rank in range(2)]
    source.copy_(parts[hvd.rank()])
    if collective == "allgather":
        assert torch.equal(hvd.allgather(source), torch.cat(parts))
    else:
        assert torch.equal(hvd.reducescatter(source, op=hvd.Sum), sum(parts).chunk(2)[hvd.rank()])
    assert not transport()._cross_memory.is_usable
    transport()._cross_memory.is_usable = True


def can_unshare():
    return shutil.which("unshare") and subprocess.run(["unshare", "--pid", "--fork", "true"]).returncode == 0


@pytest.mark.skipif(not can_unshare(), reason="needs PID namespaces")
def test_ranks_with_one_process_id_do_not_read_their_own_memory():
    """Each rank is process 1 of its namespace, where its peer's addresses are valid if they are not randomized."""
    script = (
        "import torch, horovod.torch as hvd; hvd.init(); "
        "print('gathered', hvd.allgather(torch.full((2**18,), float(hvd.rank()))).view(2, -1).mean(1).tolist())"
    )
    worker = ["unshare", "--pid", "--kill-child", "setarch", "-R", sys.executable, "-c", script]
    command = [*HOROVODRUN, "-np", "2", "--log-level", "DEBUG", *worker]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=200)
    assert output.count("gathered [0.0, 1.0]") == 2, output
    assert output.count("the peer's memory cannot be read") == 2, output


def test_a_rank_does_not_return_what_it_read_from_a_peer_that_has_left(tmp_path):
    body = """
        from horovod.common.exceptions import HorovodInternalError
        from horovod._core.transport.shm import cross_memory
        hvd.init()
        source, check_token = torch.ones(2**18), cross_memory._check_token

        def after_the_peer_has_left(*args):
            while not os.path.exists("left"):
                time.sleep(0.01)
            check_token(*args)

        if hvd.rank() == 0:
            cross_memory._check_token = after_the_peer_has_left
            try:
                print("returned", hvd.allgather(source).sum())
            except HorovodInternalError:
                print("raised")
        else:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            cross_memory._check_token = lambda *_: signal.alarm(1)
            try:
                hvd.allgather(source)
            except KeyboardInterrupt:
                source.zero_()
                open("left", "w").close()
                time.sleep(1)
    """
    code, output = run_script(tmp_path, body)
    assert code == 0 and "raised" in output and "returned" not in output, output
