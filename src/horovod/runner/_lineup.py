"""Which rank runs on which host, and the order that starts each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from horovod._control import ELASTIC_WORKER, Credentials, Placement, place
from horovod._control.rpc import is_loopback
from horovod._errors import ArgumentError
from horovod.runner._environment import worker_defaults, worker_identity
from horovod.runner._host import Host
from horovod.runner._hostlist import fill
from horovod.runner._job import Job
from horovod.runner._protocol import Ready, Start
from horovod.runner._survey import StartError, Survey


def line_up(
    job: Job, credentials: Credentials, hosts: Mapping[Host, Ready], survey: Survey
) -> Iterator[tuple[Host, Start]]:
    by_rank = _host_of_each_rank(sorted(hosts, key=lambda host: host.seat.order), job.size)
    crowds = Counter(hosts[host].machine for host in by_rank)
    master = survey.source_of(by_rank[0]), hosts[by_rank[0]].free_port
    interfaces = "" if is_loopback(credentials.host) else job.interfaces
    for host, placement in zip(by_rank, place(by_rank), strict=True):
        defaults = worker_defaults(hosts[host].cores, crowds[hosts[host].machine], master, interfaces)
        yield host, start_order(job, host, placement, credentials, interfaces, defaults)


def start_order(
    job: Job, host: Host, placement: Placement, credentials: Credentials, interfaces: str, defaults: dict[str, str]
) -> Start:
    environment = {
        **host.seat.environment,
        **job.variables,
        **({"HOROVOD_GLOO_IFACE": interfaces} if job.interfaces else {}),
        **worker_identity(placement, host.seat.redact(credentials), host.name),
        **dict.fromkeys([ELASTIC_WORKER, "HOROVOD_ELASTIC"]),  # or a job started by an elastic worker inherits them
    }
    return Start(placement.rank, job.command, job.directory, environment, defaults)


def _host_of_each_rank(hosts: list[Host], size: int) -> list[Host]:
    sharers = [host for host in hosts if host.seat.slots is None]
    spare = max(0, size - sum(host.seat.slots or 0 for host in hosts))
    shares = {host: len(range(index, spare, len(sharers))) for index, host in enumerate(sharers)}
    try:
        ranks = fill({host.name: host.seat.slots or shares[host] for host in hosts}, size)
    except ArgumentError as error:
        raise StartError(str(error)) from None
    return [host for host in hosts for _ in range(ranks.get(host.name, 0))]
