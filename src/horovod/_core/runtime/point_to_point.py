"""Send and receive between the members of one group.

[Note: Pairs]
Two ranks that exchange messages get an engine of their own, so that no third rank takes part. It connects in its first
cycle, and so an asynchronous send returns at once even if its peer has yet to receive anything. Both ends number their
messages by sender and tag, and the engine matches them as it matches any collective. On a GPU each direction has its
own stream and communicator, so that the two do not take turns.

A receive from any rank makes all of this rank's pairs listen. It is bound to the first pair whose planner holds an
unmatched send with its tag, and is an ordinary receive from then on. A message goes to the oldest receive that can take
it. So a receive from a named rank also stays unbound while an earlier one with its tag is.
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
        return (SendRecv.kind, name) in self._matcher.unmatched

    def count_unmatched(self) -> int:
        return len(self._matcher.unmatched)

    def unmatched_tags(self) -> set[int]:
        keys: list[Any] = list(self._matcher.unmatched)
        return {tag for _kind, (_sender, tag, _number) in keys}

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
        # By tag, the receives that have no number yet, oldest first. Each has the peer that it names, or None.
        self._unbound: dict[int, collections.OrderedDict[SendRecv, int | None]] = {}

    @property
    def pairs(self) -> list[Pair]:
        return list(self._pairs.values())

    def prepare(self, tensor: Any, peer: int, tag: int, is_send: bool) -> tuple[Pair | PointToPoint, SendRecv]:
        """Build a send or a receive, and return it with its owner. It has taken its turn, so it must be started."""
        if peer == self._own_index or not 0 <= peer < len(self._group.ranks):
            raise ArgumentError(f"{'send' if is_send else 'recv'} needs another rank of the group as its peer.")
        operation = SendRecv(self._group.communicator, tensor, _checked_tag(tag), is_send)
        with self._changed:
            if is_send or operation.tag not in self._unbound:
                return self._bind(operation, peer), operation
            operation.peer_rank = self._group.ranks[peer]
            self._enqueue(operation, peer)
            return self, operation

    def receive_from_any(self, tensor: Any, tag: int) -> SendRecv:
        """Start a receive from any rank. Pass it to this object's wait() or poll()."""
        if len(self._group.ranks) == 1:
            raise ArgumentError("recv needs another rank to receive from, and this group has one rank.")
        operation = SendRecv(self._group.communicator, tensor, _checked_tag(tag), is_send=False)
        with self._changed:
            for peer in set(range(len(self._group.ranks))) - {self._own_index}:
                self._pair_with(peer)
            self._enqueue(operation, None)
        return operation

    def submit(self, operation: Operation) -> None:
        """There is nothing to do, since prepare() has queued the receive."""

    def run(self, operation: Operation) -> Any:
        return self.wait(operation)

    def wait(self, operation: Any) -> Any:
        group, thread, start = self._group, threading.get_ident(), monotonic()
        group.users.add(threading.current_thread())
        group.outside_waiters[thread] = operation
        try:
            with self._changed:
                while self._is_unbound(operation):
                    if not self._changed.wait(TICK_SECONDS):
                        self._bind_ready([operation.tag])
                    if self._is_unbound(operation) and monotonic() - start > group.timeout:
                        self._give_up(operation, group.timeout_error(operation, group.timeout))
        finally:
            del group.outside_waiters[thread]
        return operation.collect() if operation.done else self._pairs[operation.sender].wait(operation)

    def poll(self, operation: Any) -> bool:
        self._bind_ready([operation.tag])
        return bool(operation.is_ready())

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
        operation.root = operation.stream_index = int(operation.sender > min(peer, self._own_index))
        operation.peer_rank = self._group.ranks[peer]
        operation.name = operation.sender, operation.tag, self._numbers[series]
        self._numbers[series] += 1
        return pair

    def _enqueue(self, operation: SendRecv, peer: int | None) -> None:
        operation.key = ANY_RANK, None
        self._unbound.setdefault(operation.tag, collections.OrderedDict())[operation] = peer
        self._bind_ready([operation.tag])

    def _is_unbound(self, operation: SendRecv) -> bool:
        return operation in self._unbound.get(operation.tag, ())

    def _bind_ready(self, tags: Collection[int] | None = None) -> None:
        """Bind each receive for which a send has arrived, and fail those that no rank could answer any more.

        `tags` are those of the receives that may be ready, if the caller knows them.
        """
        with self._changed:
            live = [pair for pair in self._pairs.values() if pair.failure is None]
            # A pair reports changes only once it is probed, so this comes before the search for sends.
            if self._unbound:
                for pair in live:
                    if not pair.is_probed:
                        pair.is_probed = True
                        pair.flush()
            for tag in self._tags_to_check(live) if tags is None else tags:
                while match := self._next_match(tag):
                    self._submit(*match)
            if self._group.failure or not live:
                self._give_up_all()
            if not self._unbound:
                for pair in live:
                    pair.is_probed = False

    def _tags_to_check(self, pairs: list[Pair]) -> Collection[int]:
        """Return the tags of the receives or of the sends that wait, whichever are fewer."""
        if len(self._unbound) <= sum(pair.count_unmatched() for pair in pairs):
            return list(self._unbound)
        return set[int]().union(*(pair.unmatched_tags() for pair in pairs))

    def _next_match(self, tag: int) -> tuple[SendRecv, int] | None:
        """Return the oldest receive with this tag that can be bound now, and its sender."""
        if tag not in self._unbound:
            return None
        oldest, named = next(iter(self._unbound[tag].items()))
        if named is not None:
            return oldest, named
        for peer, pair in self._pairs.items():
            if pair.failure is None and pair.is_requested((peer, tag, self._numbers[peer, False, tag])):
                return oldest, peer
        return None

    def _give_up_all(self) -> None:
        cause = self._group.failure
        kind = type(cause) if isinstance(cause, RuntimeError) else HorovodInternalError
        for operation in [operation for queue in self._unbound.values() for operation in queue]:
            self._give_up(operation, kind(f"{operation.describe()} failed: {cause or self.pairs[0].failure}"))

    def _submit(self, operation: SendRecv, peer: int) -> None:
        thread = threading.current_thread()
        try:
            pair = self._bind(operation, peer)
            was_user = thread in pair.users
            pair.submit(operation)
        except RuntimeError as error:
            self._give_up(operation, error)
            return
        if not was_user:  # The watchdog would expect more requests from this thread, which may be a progress thread.
            pair.users.discard(thread)
        # The other senders come first next time.
        self._pairs = {other: pair for other, pair in self._pairs.items() if other != peer} | {peer: pair}
        self._dequeue(operation)

    def _give_up(self, operation: SendRecv, error: BaseException) -> None:
        operation.error, operation.done = error, True
        self._dequeue(operation)
        if operation.on_done is not None:
            operation.on_done()

    def _dequeue(self, operation: SendRecv) -> None:
        queue = self._unbound[operation.tag]
        del queue[operation]
        if not queue:
            del self._unbound[operation.tag]
        self._changed.notify_all()


def _checked_tag(tag: Any) -> int:
    try:
        return operator.index(tag)
    except TypeError:
        raise ArgumentError(f"A tag must be a whole number, not {tag!r}.") from None
