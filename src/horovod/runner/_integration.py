"""All that Ray and Spark use of the runner. They provide the hosts, and the runner does the rest.

- run_on_hosts() runs a FunctionJob, fixed or elastic, on hosts that connect to it. Spark's tasks do so with
  join_as_host(). They bring the job's Parcel, since the links to the leader are not encrypted.
- run_elastic() runs a FunctionJob on hosts that come and go. On each host, a Ray actor holds a HostedAgent.
- Ray's fixed jobs keep an actor for each rank between calls, so they need no agent. They get their ranks and variables
  from assign_ranks(), and report errors through describe_failure(), root_cause() and rebuild_error().
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from typing import Any, TextIO

from horovod._control import Credentials, new_secret, rpc
from horovod._control.coordinator import Coordinator
from horovod.runner._agent import (
    AgentReady,
    MessageDecoder,
    Start,
    encode_message,
    free_port,
    sweep_shared_memory,
    worker_environment,
)
from horovod.runner._driver import (
    FixedSupervisor,
    Job,
    ReadyHost,
    Relay,
    Supervisor,
    assign_ranks,
    connect_to_leader,
    localize,
)
from horovod.runner._driver.elastic import ElasticOptions, ElasticSupervisor, HostConnector
from horovod.runner._function import (
    CALL_FILE,
    Failure,
    FunctionJob,
    Parcel,
    as_variables,
    describe_failure,
    open_console,
    rebuild_error,
    root_cause,
    worker_command,
)
from horovod.runner._hosts import JOIN_TIMEOUT_SECONDS, AgentStream, HostInfo, LinkStream, start_local_agent
from horovod.runner._output import Console

__all__ = [
    "JOIN_TIMEOUT_SECONDS",
    "AgentReady",
    "AgentStream",
    "Failure",
    "FunctionJob",
    "HostInfo",
    "HostedAgent",
    "Job",
    "LinkStream",
    "Parcel",
    "ReadyHost",
    "Start",
    "as_interfaces",
    "as_variables",
    "assign_ranks",
    "describe_failure",
    "free_port",
    "join_as_host",
    "rebuild_error",
    "root_cause",
    "run_elastic",
    "run_on_hosts",
    "sweep_shared_memory",
    "visible_gpus",
    "worker_environment",
]


def run_on_hosts(
    call: FunctionJob,
    listen_address: str,
    make_hosts: Callable[[Coordinator, Callable[[str], None]], contextlib.AbstractContextManager[Any]],
    stdout: TextIO | None,
    stderr: TextIO | None,
    timestamps: bool,
) -> list[Any]:
    """`make_hosts` gets the coordinator and a function that aborts the job. It gives a HostSource, or HostArrivals."""

    @contextlib.contextmanager
    def supervised(console: Console) -> Iterator[tuple[Supervisor, Coordinator]]:
        with (
            contextlib.closing(Coordinator(new_secret(), listen_address)) as coordinator,
            make_hosts(coordinator, lambda message: supervisor.abort(message)) as hosts,
        ):
            supervisor: Supervisor
            if call.job.is_elastic:
                options = ElasticOptions.from_options(call.options, call.python, dict)
                options = options._replace(finder=None, arrivals=hosts)
                supervisor = ElasticSupervisor(call.job, console, coordinator, options)
            else:
                supervisor = FixedSupervisor(call.job, console, coordinator, hosts)
            yield supervisor, coordinator

    with contextlib.closing(open_console(stdout, stderr, timestamps)) as console:
        return call.run(supervised(console))


def run_elastic(
    call: FunctionJob, coordinator: Coordinator, find_hosts: Callable[[], dict[str, int]], connector: HostConnector
) -> list[Any]:
    """Run an elastic job. The connector's streams must time out by themselves if a host does not answer."""
    options = ElasticOptions.from_options(call.options, call.python, find_hosts)
    options = options._replace(connector=connector, is_start_timed=False)
    with contextlib.closing(open_console()) as console:
        supervisor = ElasticSupervisor(call.job, console, coordinator, options)
        return call.run(contextlib.nullcontext((supervisor, coordinator)))


def join_as_host(
    credentials: Credentials,
    introduction: rpc.Message,
    python: str | None,
    variables: dict[str, str],
    parcel: Parcel,
    leader_name: str,
) -> None:
    """Join a job of run_on_hosts(), and run this host's workers until it ends. The leader reports the outcome."""
    with tempfile.TemporaryFile() as call_file:  # It has no name, so not even a kill leaves it behind.
        call_file.write(parcel.pickled_call)
        call_file.flush()
        job = _local_job(python, variables)
        job.variables.update(parcel.variables | {CALL_FILE: f"/proc/{os.getpid()}/fd/{call_file.fileno()}"})
        link, _, requests = connect_to_leader(credentials.host, credentials.port, credentials.secret, introduction)
        with contextlib.closing(link):
            Relay(job, credentials.job, credentials.secret, LinkStream(link), leader_name).run(requests)


class HostedAgent:
    """An agent that is a child of this process. It ends its workers if this process dies."""

    def __init__(self, job_id: str, secret: str, gpus: Iterable[Any]) -> None:
        self._job, self._secret = _local_job(None, visible_gpus(gpus)), secret
        self._agent, self._decoder = start_local_agent(job_id, site=True), MessageDecoder()

    def read(self, timeout: float | None) -> bytes | OSError:
        """Return the agent's next bytes, or the error that ended its stream."""
        try:
            return self._agent.read(timeout)
        except OSError as error:
            return error

    def write(self, data: bytes) -> None:
        for request in self._decoder.feed(data):
            self._agent.write(encode_message(localize(request, self._job, self._secret)))


def _local_job(python: str | None, variables: dict[str, str]) -> Job:
    """Return a job whose workers start with this process's Python, directory and modules."""
    if python in (None, sys.executable):  # Ray and Spark add the user's modules to sys.path, and not to PYTHONPATH.
        variables = variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return Job(worker_command(python or sys.executable), 1, os.getcwd(), variables)


def visible_gpus(gpus: Iterable[Any]) -> dict[str, str]:
    """Show each worker all of the job's GPUs on its host, so that the local rank picks one and NCCL sees the rest."""
    listed = ",".join(dict.fromkeys(map(str, gpus)))
    return {"CUDA_VISIBLE_DEVICES": listed} if listed else {}


def as_interfaces(nics: str | Collection[str] | None) -> list[str]:
    """Each host takes the first of these that it has, so a list keeps its order."""
    if isinstance(nics, str):
        return [nics]
    return sorted(nics) if isinstance(nics, Set) else list(nics or ())
