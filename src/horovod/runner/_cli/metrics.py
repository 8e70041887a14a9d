"""horovodrun --metrics-port: the job's figures for Prometheus. They are read only when it asks for them."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from socketserver import TCPServer
from typing import Any

from horovod._errors import ArgumentError
from horovod._extras import require
from horovod.runner._record import Journal

# Each has its name, its key in a rank's overview, the label for the parts of that value if it has any, and its help.
_RANK_METRICS = [
    ("steps_total", "step", None, "The optimizer steps of the rank's process."),
    ("step_seconds", "step_seconds", None, "The mean time of the rank's latest steps."),
    ("step_part_seconds", "step_parts", "part", "The parts of that time."),
    ("part_seconds_total", "total_parts", "part", "Where the rank's time has gone since the last reset."),
    ("collective_bytes_total", "bytes", None, "The bytes that the rank has given to collectives since the last reset."),
    ("seconds_since_step", "seconds_since_step", None, "The time since the rank finished a step."),
    ("memory_bytes", "memory", "device", "The rank's resident memory, and its tensors on the GPU."),
]
_COUNTED_EVENTS = {
    "reset": "The elastic resets.",
    "restart": "The restarts of the whole job.",
    "checkpoint": "The complete checkpoints.",
    "stall": "The stall warnings, deadlocks and waits past the stall limit.",
    "failure": "The failures, including those that the job survived.",
}


def serve_metrics(address: str, port: int, journal: Journal) -> TCPServer:
    """Answer on a daemon thread, for as long as this process lasts. Raises ArgumentError if that is impossible."""
    try:
        prometheus = require("prometheus_client", "metrics")
    except ModuleNotFoundError as error:
        raise ArgumentError(f"--metrics-port cannot be used. {error}") from None
    registry = prometheus.CollectorRegistry()
    registry.register(_Collector(journal))
    try:
        server: TCPServer = prometheus.start_http_server(port, address, registry)[0]
    except (OSError, UnicodeError) as error:
        is_port_at_fault = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
        fix = "another port, or 0 for any free one" if is_port_at_fault else "an address of this host"
        reason = getattr(error, "strerror", error)
        raise ArgumentError(f"cannot serve metrics at {address}:{port}: {reason}; give --metrics-port {fix}") from None
    return server


class _Collector:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        ranks = self._journal.ranks()
        yield GaugeMetricFamily("roundel_ranks", "The ranks that are in the job now.", len(ranks))
        for kind, meaning in _COUNTED_EVENTS.items():
            yield CounterMetricFamily(f"roundel_{kind}s_total", meaning, self._journal.counts[kind])
        for name, key, part_label, meaning in _RANK_METRICS:
            family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            label_names = ["rank", "worker", "host", *([part_label] if part_label else [])]
            family = family_type(f"roundel_{name}", meaning, labels=label_names)
            for rank in ranks:
                labels = [str(rank["rank"]), str(rank["worker"]), rank["host"].encode(errors="replace").decode()]
                if isinstance(value := rank[key], dict):
                    for part, amount in value.items():
                        family.add_metric([*labels, part], amount)
                elif value is not None:
                    family.add_metric(labels, value)
            yield family
