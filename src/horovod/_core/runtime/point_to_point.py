"""Send and receive between the members of one group.

[Note: Pairs]
Two ranks that exchange messages get an engine of their own, so that no third rank takes part. It connects in its first
cycle, and so an asynchronous send returns at once even if its peer has yet to receive anything. Both ends number their
messages by sender and tag, and the engine matches them as it matches any collective.

A receive from any rank makes all of this rank's pairs listen. It is bound to the first pair whose planner holds an
unmatched send with its tag, and is an ordinary receive from then on.
"""

from __future__ import annotations

import collections
import operator
import threading
from collections.abc import Callable, Collection, Sequence
from time import monotonic
from typing import Any

from horovod._control.health import ANY_RANK, name_group
from horovod._control.rpc import TICK_SECONDS
from horovod._core.engine import Operation, RequestList
from horovod._core.ops import SendRecv
from horovod._core.runtime.job_engine import JobEngine
from horovod._errors import ArgumentError, HorovodInternalError


class Pair(JobEngine):
    """The engine of two members of a group. `on_change` is called when its peer's requests may have changed."""

    def __init__(self, group: JobEngine, members: Sequence[int], on_change: Callable[[], None]) -> None:
        ranks, key = [group.ranks[index] for index in members], f"{group.key}#{members[0]}-{members[1]}"
        super().__init__(group.context, ranks, key, name_group(ranks, False, key=key))
        self._on_change = on_change
        self.watch()

    def is_requested(self, name: tuple[int, int, int]) -> bool:
        return (SendRecv.kind, name) in self._planner.unmatched

    def _run_alone(self, operation: Operation, thread: int) -> None:
        if not self._is_connected:
            self.connect()
        super()._run_alone(operation, thread)

    def _run_cycle(self) -> None:
        if not self._is_connected:
            self.connect()
        super()._run_cycle()

    def _run_planned(self, messages: Sequence[bytes], own: bytes, request_list: RequestList) -> None:
        super()._run_planned(messages, own, request_list)
        if self.is_probed:
            self._on_change()

    def _timed_operations(self) -> Collection[Operation]:
        return self.waiters.values()  # A receive may be posted long before anything is sent.


class PointToPoint:
    """See [Note: Pairs]. Peers are given by their index in the group."""

    def __init__(self, group: JobEngine, own_index: int) -> None:
        self._group, self._own_index = group, own_index
        self._pairs: dict[int, Pair] = {}
        self._numbers: collections.Counter[tuple[int, bool, int]] = collections.Counter()  # by peer, direction and tag
        self._changed = threading.Condition()
        self._unbound: list[SendRecv] = []  # the receives from any rank that have no sender yet, oldest first

    @property
    def pairs(self) -> list[Pair]:
        return list(self._pairs.values())

    def prepare(self, tensor: Any, peer: int, tag: int, is_send: bool) -> tuple[Pair, SendRecv]:
        """Build a send or a receive. The caller must run or submit it, since it has taken its number."""
        if peer == self._own_index or not 0 <= peer < len(self._group.ranks):
            raise ArgumentError(f"{'send' if is_send else 'recv'} needs another rank of the group as its peer.")
        operation = SendRecv(self._group.communicator, tensor, _checked_tag(tag), is_send)
        with self._changed:
            return self._bind(operation, peer), operation

    def receive_from_any(self, tensor: Any, tag: int) -> SendRecv:
        """Start a receive from any rank. Pass it to this object's wait() or poll()."""
        if len(self._group.ranks) == 1:
            raise ArgumentError("recv needs another rank to receive from, and this group has one rank.")
        operation = SendRecv(self._group.communicator, tensor, _checked_tag(tag), is_send=False)
        operation.key = ANY_RANK, None
        with self._changed:
            for peer in set(range(len(self._group.ranks))) - {self._own_index}:
                self._pair_with(peer)
            self._unbound.append(operation)
            self._bind_ready()
        return operation

    def wait(self, operation: Any) -> Any:
        group, thread, start = self._group, threading.get_ident(), monotonic()
        group.users.add(thread)
        group.outside_waiters[thread] = operation
        try:
            with self._changed:
                while operation in self._unbound:
                    if not self._changed.wait(TICK_SECONDS):
                        self._bind_ready()
                    if operation in self._unbound and monotonic() - start > group.timeout:
                        self._give_up(operation, group.timeout_error(operation, group.timeout))
        finally:
            del group.outside_waiters[thread]
        return operation.collect() if operation.done else self._pairs[operation.sender].wait(operation)

    def poll(self, operation: Operation) -> bool:
        self._bind_ready()
        return operation.done

    def flush(self) -> None:
        """There is nothing to do, since no message is deferred."""

    def close(self) -> None:
        """Call this once the group has failed, so that no pair is added."""
        self._bind_ready()
        for pair in self.pairs:
            pair.close()

    def _pair_with(self, peer: int) -> Pair:
        if (pair := self._pairs.get(peer)) is None:
            if self._group.failure is not None:
                raise HorovodInternalError(f"send and recv cannot start: {self._group.failure}")
            pair = self._pairs[peer] = Pair(self._group, sorted((peer, self._own_index)), self._bind_ready)
        pair.timeout = self._group.timeout
        return pair

    def _bind(self, operation: SendRecv, peer: int) -> Pair:
        pair, series = self._pair_with(peer), (peer, operation.is_send, operation.tag)
        operation.sender = self._own_index if operation.is_send else peer
        operation.root = int(operation.sender > min(peer, self._own_index))
        operation.peer_rank = self._group.ranks[peer]
        operation.name = operation.sender, operation.tag, self._numbers[series]
        self._numbers[series] += 1
        return pair

    def _bind_ready(self) -> None:
        """Bind each receive for which a send has arrived, and fail those that no rank could answer any more."""
        with self._changed:
            live = {peer: pair for peer, pair in self._pairs.items() if pair.failure is None}
            for operation in list(self._unbound):
                tag = operation.tag
                ready = (peer for peer in live if live[peer].is_requested((peer, tag, self._numbers[peer, False, tag])))
                if (peer := next(ready, None)) is not None:
                    self._submit(operation, peer)
                elif (cause := self._group.failure) or not live:
                    kind = type(cause) if isinstance(cause, RuntimeError) else HorovodInternalError
                    self._give_up(operation, kind(f"{operation.describe()} failed: {cause or self.pairs[0].failure}"))
            newly_probed = [pair for pair in live.values() if self._unbound and not pair.is_probed]
            for pair in live.values():
                pair.is_probed = bool(self._unbound)
            for pair in newly_probed:
                pair.flush()
            if newly_probed:  # Those pairs did not report a send that arrived after the check above.
                self._bind_ready()

    def _submit(self, operation: SendRecv, peer: int) -> None:
        pair, thread = self._bind(operation, peer), threading.get_ident()
        was_user = thread in pair.users
        try:
            pair.submit(operation)
        except RuntimeError as error:
            self._give_up(operation, error)
            return
        if not was_user:  # The watchdog would expect more requests from this thread, which may be a progress thread.
            pair.users.discard(thread)
        # The other senders come first next time.
        self._pairs = {other: each for other, each in self._pairs.items() if other != peer} | {peer: pair}
        self._unbound.remove(operation)
        self._changed.notify_all()

    def _give_up(self, operation: SendRecv, error: BaseException) -> None:
        operation.error, operation.done = error, True
        self._unbound.remove(operation)
        self._changed.notify_all()
        if operation.on_done is not None:
            operation.on_done()


def _checked_tag(tag: Any) -> int:
    try:
        return operator.index(tag)
    except TypeError:
        raise ArgumentError(f"A tag must be a whole number, not {tag!r}.") from None
