"""The simulator's check for races can fail. Without these tests, a run with no races would prove nothing."""

import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import horovod.torch as hvd
import simgpu
from ranks import Job, on_ranks

pytestmark = pytest.mark.gpu(simulated=True)

RUN = Path(simgpu.__file__).with_name("run.py")
READ_ON_A_SIDE_STREAM = """
import sys, torch
ones, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
if sys.argv[1] == "wait":
    side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    print(ones.sum().item())
"""


def run_on_a_simulator_of_its_own(*arguments):
    return subprocess.run([sys.executable, RUN, sys.executable, "-c", *arguments], capture_output=True, text=True)


def test_a_missing_stream_wait_fails_the_run_though_the_numbers_are_right():
    done = run_on_a_simulator_of_its_own(READ_ON_A_SIDE_STREAM, "no wait")
    assert (done.returncode, done.stdout) == (1, "4.0\n")
    assert re.search(r"sum at <string>:7 reads 16 bytes .* without waiting for fill_ at <string>:3", done.stderr)


def test_the_same_script_passes_with_the_wait():
    done = run_on_a_simulator_of_its_own(READ_ON_A_SIDE_STREAM, "wait")
    assert (done.returncode, done.stdout) == (0, "4.0\n"), done.stderr


def test_a_run_ends_with_the_exit_code_of_its_command():
    assert run_on_a_simulator_of_its_own("raise SystemExit(7)").returncode == 7


@pytest.mark.parametrize("is_recorded", [False, True], ids=["without record_stream", "with record_stream"])
def test_freeing_memory_that_another_stream_reads_needs_record_stream(is_recorded):
    # A stream has its own pool of blocks, so the second tensor is given the first one's block if that is free.
    owner, reader = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.empty_cache()
    with simgpu.expect_races() as races, torch.cuda.stream(owner):
        first = torch.ones(4, device="cuda")
        reader.wait_stream(owner)
        with torch.cuda.stream(reader):
            first.sum()
        if is_recorded:
            first.record_stream(reader)
        del first
        torch.zeros(4, device="cuda")
        torch.cuda.synchronize()
    assert len(races) == (0 if is_recorded else 1)
    assert all(re.search(r"writes 16 bytes .* without waiting for sum .* which reads them", race) for race in races)


@on_ranks(Job(2, "nccl", "always", device="cuda"))
@pytest.mark.parametrize(
    ("left_out", "expected"),
    [
        ("no wait", None),
        ("the side stream's wait", r"reads 16 bytes on stream \d+ without waiting for fill_"),
        ("the caller's wait", r"sum at test_simgpu.py:\d+ reads 16 bytes on stream \d+ without waiting for"),
    ],
    ids=["none", "side stream", "caller"],
)
def test_each_stream_wait_around_an_allreduce_is_missed(left_out, expected):
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    hvd.allreduce(torch.ones(4, device="cuda"))  # The first call connects, which waits for the GPU.
    torch.cuda.synchronize()
    caller, wait_event = torch.cuda.current_stream(), torch.cuda.Stream.wait_event

    def wait_unless_left_out(stream, event):
        if left_out != ("the caller's wait" if stream == caller else "the side stream's wait"):
            wait_event(stream, event)

    with simgpu.expect_races() as races, mock.patch.object(torch.cuda.Stream, "wait_event", wait_unless_left_out):
        hvd.allreduce_(torch.ones(4, device="cuda")).sum()
        torch.cuda.synchronize()
    if expected is None:
        assert races == []
    else:
        assert any(re.search(expected, race) for race in races), races


def test_a_kernel_for_lists_counts_as_a_write():
    weight = torch.nn.Parameter(torch.ones(2, device="cuda"))
    weight.grad = torch.ones_like(weight)
    before = weight.grad._version
    torch.nn.utils.clip_grad_norm_([weight], 0.1)
    assert weight.grad._version > before
