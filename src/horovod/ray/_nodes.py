"""Ray's nodes as the hosts of an elastic job: an actor holds each node's slots, and carries its agent's stream."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray

from horovod.ray._placement import Needs, describe_shortage
from horovod.runner._hired import job_here
from horovod.runner._host import Line, Seat, start_local_agent
from horovod.runner._joining import localize
from horovod.runner._protocol import Decoder, encode

_POLL_SECONDS = 0.2


class Nodes:
    def __init__(self, discovery: Any, needs: Needs, most: int | None, patience: float, secret: str) -> None:
        self._discovery, self._needs, self._most, self._patience = discovery, needs, most, patience
        self._secret = secret
        self._slots: dict[str, int] = {}  # of every node that was ever listed

    def find(self) -> dict[str, int]:
        found = {name: int(slots) for name, slots in self._discovery.find_available_hosts_and_slots().items() if slots}
        self._slots |= found
        return found

    def reach(self, name: str, order: int, slots: int | None, is_remote: bool, job_id: str) -> tuple[Seat, Line]:
        share = self._needs.times(min(self._slots[name], self._most or self._slots[name]))
        threads = {"OMP_NUM_THREADS": str(max(1, int(self._needs.cpus)))}  # Ray's is for the whole share
        seat = Seat(name, order, slots, False, threads, [ray.util.get_node_ip_address()], has_secret=True)
        return seat, ActorLine(name, share, self._patience, job_id, self._secret)


class AgentHolder:
    """An actor. When it dies, its agent ends the node's workers."""

    def __init__(self, job_id: str, secret: str) -> None:
        self._job, self._secret = job_here(gpus=ray.get_gpu_ids()), secret
        self._agent, self._decoder = start_local_agent(job_id, site=True), Decoder()

    def read(self, timeout: float | None) -> bytes | OSError:
        try:
            return self._agent.read(timeout)
        except OSError as error:
            return error

    def write(self, data: bytes) -> None:
        for order in self._decoder.feed(data):
            self._agent.write(encode(localize(order, self._job, self._secret)))


class ActorLine:
    def __init__(self, node: str, share: Needs, patience: float, job_id: str, secret: str) -> None:
        self._share, self._patience = share, patience
        self._group = ray.util.placement_group([{**share.bundle(), f"node:{node}": 0.001}])
        self._actor = share.start_actor(AgentHolder, self._group, 0, job_id, secret, max_concurrency=2)
        self._deadline: float | None = time.monotonic() + patience  # for the first answer
        self._is_cut = threading.Event()

    def read(self, timeout: float | None) -> bytes:
        # The actor applies the timeout too, unless its node is lost.
        deadline = self._deadline if timeout is None else time.monotonic() + timeout
        try:
            answer = self._get(self._actor.read.remote(timeout), deadline)
        except TimeoutError:
            if timeout is not None:
                raise
            raise ConnectionError(describe_shortage(f"{self._share.bundle()} there", self._patience)) from None
        self._deadline = None
        if isinstance(answer, OSError):
            raise answer
        return bytes(answer)

    def write(self, data: bytes) -> None:
        self._get(self._actor.write.remote(data), None)

    def cut(self) -> None:
        self._is_cut.set()
        with contextlib.suppress(ConnectionError), _as_lost_line():
            ray.kill(self._actor)
            ray.util.remove_placement_group(self._group)

    def close(self) -> None:
        """`cut` has always come first."""

    def _get(self, call: Any, deadline: float | None) -> Any:
        with _as_lost_line():
            while not ray.wait([call], timeout=_POLL_SECONDS)[0]:
                if self._is_cut.is_set():
                    raise ConnectionError("its actor was ended")
                if deadline is not None and time.monotonic() > deadline:
                    raise TimeoutError
            return ray.get(call)


@contextlib.contextmanager
def _as_lost_line() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise ConnectionError(f"Ray lost its actor: {error}") from None
