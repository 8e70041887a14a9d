"""Assigning ranks to hosts, and building the environment with which each worker starts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from horovod import _variables
from horovod._control import ELASTIC_WORKER, Credentials, Placement, place
from horovod._errors import ArgumentError
from horovod._settings import variable_of
from horovod.runner._agent import AgentReady, Start
from horovod.runner._debugger import HOOK
from horovod.runner._driver.job import Job, StartError
from horovod.runner._hosts import HostInfo, fill_slots


class ReadyHost(NamedTuple):
    """A host that has passed the preflight, and can take workers."""

    info: HostInfo
    facts: AgentReady
    address: str  # its own address on the network that the job uses


def assign_ranks(
    job: Job, credentials: Credentials, hosts: Sequence[ReadyHost], interfaces: str
) -> Iterator[tuple[int, Start]]:
    """For each rank of a fixed job in turn, yield the index of its host and the request that starts it."""
    indices = _host_of_each_rank([host.info for host in hosts], job.size)
    by_rank = [hosts[index] for index in indices]
    placements = place([host.info.name for host in by_rank])  # Spark has several agents on one host, with one name.
    return zip(indices, start_requests(job, by_rank, [credentials] * job.size, placements, interfaces), strict=True)


def start_requests(
    job: Job,
    hosts: Sequence[ReadyHost],
    credentials: Sequence[Credentials],
    placements: Sequence[Placement],
    interfaces: str,
) -> Iterator[Start]:
    """Yield the request that starts each rank. The three sequences have one item for each rank."""
    ranks_per_machine = Counter(host.facts.machine for host in hosts)
    master = hosts[0].address, hosts[0].facts.free_port
    variables = {name: value for name, value in job.variables.items() if name not in job.unsent_variables}
    for (info, facts, _), own_credentials, placement in zip(hosts, credentials, placements, strict=True):
        environment = {
            **info.environment,
            **variables,
            **({variable_of("interfaces"): interfaces} if job.interfaces else {}),
            **placement.to_environment(),
            **placement.to_torchrun_environment(),
            **info.redact(own_credentials).to_environment(),
            _variables.HOSTNAME: info.name,
            # Unset these, so that a job that an elastic worker starts does not inherit them.
            **dict.fromkeys([ELASTIC_WORKER, _variables.ELASTIC]),
        }
        defaults = worker_defaults(facts.cores, ranks_per_machine[facts.machine], master, interfaces)
        if job.is_interactive:
            defaults["PYTHONBREAKPOINT"] = HOOK
        takes_input = job.is_interactive and placement.rank == 0
        yield Start(placement.rank, job.command, job.directory, environment, defaults, takes_input)


def _host_of_each_rank(hosts: Sequence[HostInfo], size: int) -> list[int]:
    """Fill the hosts in their `order`. Those without a slot count share the remaining ranks evenly."""
    ordered = sorted(range(len(hosts)), key=lambda index: hosts[index].order)
    sharers = [index for index in ordered if hosts[index].slots is None]
    spare = max(0, size - sum(host.slots or 0 for host in hosts))
    shares = {index: len(range(position, spare, len(sharers))) for position, index in enumerate(sharers)}
    slots = {index: hosts[index].slots or shares[index] for index in ordered}
    by_name = Counter[str]()
    for index in ordered:
        by_name[hosts[index].name] += slots[index]
    try:
        fill_slots(by_name, size)  # This raises if the ranks do not fit.
    except ArgumentError as error:
        raise StartError(str(error)) from None
    return [index for index in ordered for _ in range(slots[index])][:size]


def worker_defaults(cores: int, ranks_on_machine: int, master: tuple[str, int], interfaces: str) -> dict[str, str]:
    """Return the variables that the user may override.

    `master` is a free address and port on rank 0's host, for the user's own process group.
    """
    return {
        "OMP_NUM_THREADS": str(max(1, cores // ranks_on_machine)),
        "PYTHONUNBUFFERED": "1",
        "MASTER_ADDR": master[0],
        "MASTER_PORT": str(master[1]),
        **({"NCCL_SOCKET_IFNAME": f"={interfaces}"} if interfaces else {}),
    }
