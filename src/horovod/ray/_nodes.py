"""Ray's nodes as the hosts of an elastic job: an actor holds each node's slots, and carries its agent's stream."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray

from horovod.ray._resources import Resources, describe_shortage
from horovod.runner._integration import AgentStream, HostedAgent, HostInfo

_POLL_SECONDS = 0.2


class Nodes:
    def __init__(self, discovery: Any, resources: Resources, most: int | None, timeout: float, secret: str) -> None:
        self._discovery, self._resources, self._most, self._timeout = discovery, resources, most, timeout
        self._secret = secret
        self._slots: dict[str, int] = {}  # the slots of every node that was ever listed

    def find(self) -> dict[str, int]:
        found = {name: int(slots) for name, slots in self._discovery.find_available_hosts_and_slots().items() if slots}
        self._slots |= found
        return found

    def connect(
        self, name: str, order: int, slots: int | None, is_remote: bool, job_id: str
    ) -> tuple[HostInfo, AgentStream]:
        node_resources = self._resources.times(min(self._slots[name], self._most or self._slots[name]))
        # Ray sets this variable for the actor's whole share of the node, and not for one worker.
        threads = {"OMP_NUM_THREADS": str(max(1, int(self._resources.cpus)))}
        info = HostInfo(name, order, slots, False, threads, [ray.util.get_node_ip_address()], has_secret=True)
        return info, ActorStream(name, node_resources, self._timeout, job_id, self._secret)


class AgentActor(HostedAgent):
    """The actor that reserves a node's slots, and runs the node's agent."""

    def __init__(self, job_id: str, secret: str) -> None:
        super().__init__(job_id, secret, ray.get_gpu_ids())


class ActorStream:
    def __init__(self, node: str, node_resources: Resources, timeout: float, job_id: str, secret: str) -> None:
        self._node_resources, self._timeout = node_resources, timeout
        self._group = ray.util.placement_group([{**node_resources.bundle(), f"node:{node}": 0.001}])
        self._actor = node_resources.start_actor(AgentActor, self._group, 0, job_id, secret, max_concurrency=2)
        self._deadline: float | None = time.monotonic() + timeout  # This applies to the first answer only.
        self._is_interrupted = threading.Event()

    def read(self, timeout: float | None) -> bytes:
        # The actor applies the timeout too, but cannot answer if its node is lost.
        deadline = self._deadline if timeout is None else time.monotonic() + timeout
        try:
            answer = self._get(self._actor.read.remote(timeout), deadline)
        except TimeoutError:
            if timeout is not None:
                raise
            raise ConnectionError(describe_shortage(f"{self._node_resources.bundle()} there", self._timeout)) from None
        self._deadline = None
        if isinstance(answer, OSError):
            raise answer
        return bytes(answer)

    def write(self, data: bytes) -> None:
        self._get(self._actor.write.remote(data), None)

    def interrupt(self) -> None:
        self._is_interrupted.set()
        with contextlib.suppress(ConnectionError), _as_connection_error():
            ray.kill(self._actor)
            ray.util.remove_placement_group(self._group)

    def close(self) -> None:
        """Do nothing, because interrupt() is always called first and releases everything."""

    def _get(self, call: Any, deadline: float | None) -> Any:
        with _as_connection_error():
            while not ray.wait([call], timeout=_POLL_SECONDS)[0]:
                if self._is_interrupted.is_set():
                    raise ConnectionError("its actor was ended")
                if deadline is not None and time.monotonic() > deadline:
                    raise TimeoutError
            return ray.get(call)


@contextlib.contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise ConnectionError(f"Ray lost its actor: {error}") from None
