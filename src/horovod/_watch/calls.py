"""Logging and timing the calls of one of PyTorch's own groups, through its hooks. See [Note: Watching calls]."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch.distributed as dist

from horovod import _torch_private
from horovod._control.health import TORCH_GROUP, name_group
from horovod._core import (
    ACCELERATOR,
    Call,
    CallLog,
    LaunchRecorder,
    allow_queries_during_capture,
    call_site,
    is_training_thread,
    timer,
    watched_job,
)
from horovod._patches.watching import around_waits

HAS_HOOKS = hasattr(dist.ProcessGroup, "register_pre_hook")  # since PyTorch 2.14

_HOOK_ID = 0x5761746368  # Any number will do that the script's own hooks do not have.
_SPELLINGS = {"ALLREDUCE": "all_reduce", "ALLGATHER": "all_gather", "ALLTOALL": "all_to_all"}
_NAMES = {number: _SPELLINGS.get(name, name.lower()) for name, number in _torch_private.hooked_operations().items()}
_MESSAGES = {"send": "send to", "recv": "recv from"}
_NOT_CALLS = {"split", "new_window"}


class GroupCalls:
    """It has a log for the calls on the CPU, one for the collectives on the GPU, and one for each peer of a GPU."""

    has_sent_messages = False  # This process has made a send or a receive, in any group.
    latest_on_host: Call | None = None
    # Gloo's work for a reduce_scatter never says that it is complete. So such a call counts as running only while a
    # thread is in its wait(). This has the latest call's log and work, if it is one.
    without_completion: tuple[CallLog, Any] | None = None

    def __init__(self, group: Any, key: str, job: watched_job.WatchedJob) -> None:
        self._group, self._key, self._job = group, key, job
        backends = _torch_private.backends_of(group)
        self._has_nccl = ACCELERATOR in backends and backends[ACCELERATOR].name() == "nccl"
        self._names: list[str] = []  # of the logs
        self._recorders: dict[int | None, LaunchRecorder] = {}  # by peer; None stands for the collectives
        # By thread, the launch on a GPU that is between its two hooks. It is None during the capture of a graph.
        self._launches: dict[int, tuple[LaunchRecorder, Call] | None] = {}
        self._timed_pass = -1
        _time_waits()
        group.register_pre_hook(_HOOK_ID, self._before)
        group.register_post_hook(_HOOK_ID, self._after)

    def close(self) -> None:
        self._group.unregister_pre_hook(_HOOK_ID)
        self._group.unregister_post_hook(_HOOK_ID)
        for name in self._names:
            self._job.watchdog.unwatch_calls(name)

    @functools.cached_property
    def _ranks(self) -> list[int]:
        """PyTorch records them only after it has announced the group."""
        return dist.get_process_group_ranks(self._group)

    @functools.cached_property
    def _host_log(self) -> CallLog:
        log = self._add_log(self._ranks, "cpu", is_on_host=True)
        if self._has_nccl:  # A barrier shows no device, so NCCL's is logged here too.
            log.allow_queries = allow_queries_during_capture
        return log

    def _add_log(self, ranks: list[int], purpose: str, is_on_host: bool = False) -> CallLog:
        is_global = sorted(ranks) == list(range(self._job.placement.size))
        title = "" if self._group is dist.group.WORLD else f"process group {self._ranks}"
        log, name = CallLog(is_on_host), name_group(ranks, is_global, title, f"{self._key}/{purpose}/{TORCH_GROUP}")
        self._names.append(name)
        self._job.watchdog.watch_calls(name, log)
        return log

    def _before(self, call: Any) -> None:
        tensors = call.input_tensors or call.output_tensors
        for tensor in tensors:
            timer.bytes += 0 if tensor.is_sparse else tensor.nbytes
        if self._has_nccl:
            self._before_launch(call, tensors)

    def _before_launch(self, call: Any, tensors: list[Any]) -> None:
        thread, what = threading.get_ident(), _NAMES[call.name.value]
        if refused := self._launches.pop(thread, None):  # PyTorch raised, so the peers will not count that call.
            refused[0].log.cancel(refused[1], 1)
        if not tensors or tensors[0].device.type != ACCELERATOR:
            return
        timer.has_gpu_work, self._launches[thread] = True, None
        if _torch_private.is_stream_capturing():
            return
        peer = self._ranks[call.root] if what in _MESSAGES else None
        if peer not in self._recorders:
            ranks = self._ranks if peer is None else sorted({peer, self._job.placement.rank})
            self._recorders[peer] = LaunchRecorder(self._add_log(ranks, "gpu" if peer is None else "messages"))
        recorder, what = self._recorders[peer], what if peer is None else f"{_MESSAGES[what]} rank {peer}"
        self._launches[thread] = recorder, recorder.begin(tensors[0].get_device(), what, call_site(2))

    def _after(self, call: Any) -> None:
        what = _NAMES[call.name.value]
        timer.completed += 1
        if what in _MESSAGES:
            GroupCalls.has_sent_messages = True
        if self._launches and threading.get_ident() in self._launches:
            if launch := self._launches.pop(threading.get_ident()):
                launch[0].end(launch[1], call.work)
        elif what not in _MESSAGES and what not in _NOT_CALLS:  # Gloo's messages end only inside wait().
            log, work = self._host_log, call.work
            GroupCalls.latest_on_host = entry = log.add(what, None, _yes)  # A rank that waits is still at its line.
            can_tell = work is not None and not what.startswith("reduce_scatter")
            GroupCalls.without_completion = None if can_tell or work is None else (log, work)
            log.hold_work(entry, work.is_completed if can_tell else _yes)
            if what == "all_reduce":
                self._time_end_of_pass()

    def _time_end_of_pass(self) -> None:
        """DDP waits in a callback at the end of the pass. It queues that after its last call, and so after ours."""
        task = _torch_private.current_graph_task()
        if task >= 0 and task != self._timed_pass and not _torch_private.is_in_compiled_autograd():
            self._timed_pass = task
            _torch_private.after_backward(_start_wait_of_pass)


def _start_wait_of_pass() -> None:
    if timer.start_wait():
        _torch_private.after_backward(functools.partial(timer.end_wait, False, False))


def _yes() -> bool:
    return True


@functools.cache
def _time_waits() -> None:
    around_waits(_start_wait, _end_wait)


def _start_wait(work: Any) -> bool:
    latest, untold = GroupCalls.latest_on_host, GroupCalls.without_completion
    if latest is not None and untold is not None and untold[1] is work:
        GroupCalls.without_completion = None
        untold[0].reopen(latest, work.is_completed)
    return is_training_thread(threading.get_ident()) and timer.start_wait()


def _end_wait(work: Any, is_timed: bool) -> None:
    if is_timed:
        timer.end_wait(False, _torch_private.current_graph_task() < 0)
    latest = GroupCalls.latest_on_host
    is_its_work = latest is not None and getattr(latest.is_finished, "__self__", None) is work
    if latest is not None and is_its_work and (work.is_completed() or latest.what.startswith("reduce_scatter")):
        latest.is_finished = _yes  # The log lets go of the work, and so of its tensors.


# A hook can run while a compiled function does, and must not be compiled with it.
_torch_private.never_trace(GroupCalls)
