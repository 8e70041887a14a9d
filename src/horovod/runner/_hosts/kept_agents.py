"""The agents that stand by between two attempts of a job, with their spares."""

from __future__ import annotations

import contextlib
import time

from horovod.runner._agent import STANDBY_SECONDS, Resume, encode_message
from horovod.runner._hosts.connection import AgentStream


class KeptAgents:
    def __init__(self) -> None:
        self._streams: dict[str, tuple[AgentStream, float]] = {}

    def keep(self, host: str, stream: AgentStream) -> None:
        """Take the stream of an agent that has answered with StandingBy."""
        if host in self._streams:
            self._streams.pop(host)[0].close()
        self._streams[host] = stream, time.monotonic()

    def resume(self, host: str, job_id: str) -> AgentStream | None:
        """Return the stream of this host's agent, which now behaves as a new one. Return None if it has none left."""
        if host not in self._streams:
            return None
        stream, since = self._streams.pop(host)
        if time.monotonic() - since < STANDBY_SECONDS / 2:  # Otherwise it may be about to give up.
            with contextlib.suppress(OSError):
                with contextlib.suppress(TimeoutError):
                    stream.read(0)  # An agent that stands by is silent, so this only shows whether it has ended.
                stream.write(encode_message(Resume(job_id)))
                return stream
        stream.close()
        return None

    def close(self) -> None:
        """End the agents that no attempt has taken. An agent ends its spares when its stream closes."""
        while self._streams:
            self._streams.popitem()[1][0].close()
