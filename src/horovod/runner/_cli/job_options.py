"""Turning horovodrun's options into a job and its supervisor."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator

from horovod import _variables
from horovod._control import new_secret
from horovod._control.coordinator import Coordinator
from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod._logging import log_level
from horovod._settings import REPORT, TIME_LIMIT, Settings, read_variable, variable_of
from horovod.runner._cli.tunables import to_variables
from horovod.runner._driver import FixedSupervisor, Job, Supervisor
from horovod.runner._hosts import ListedHosts, SshConnector
from horovod.runner._output import Console


def describe_job(options: Namespace) -> Job:
    """Return the job that the options describe. Raises ArgumentError if they do not fit together."""
    _check_sizes(options)
    sources = [name for name in ("hosts", "hostfile", "host_discovery_script", "coordinator") if vars(options)[name]]
    if len(sources) > 1:
        raise ArgumentError(f"--{' and --'.join(sources).replace('_', '-')} each say where the hosts are; give one")
    is_elastic = bool(options.host_discovery_script or options.min_num_proc)
    if not options.coordinator and (options.num_hosts or options.host_rank is not None or options.secret_file):
        raise ArgumentError("--num-hosts, --host-rank and --secret-file need --coordinator HOST:PORT")
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        raise ArgumentError("the working directory no longer exists; change to one that does") from None
    variables = to_variables(vars(options))
    if options.verbose and not options.log_level and log_level(os.environ) > logging.INFO:
        variables[_variables.LOG_LEVEL] = "INFO"
    if options.report:
        variables[REPORT] = "1"
    if options.tcp_flag:
        variables["NCCL_IB_DISABLE"] = "1"
    if timeout := options.start_timeout or read_variable(variable_of("start_timeout"), TIME_LIMIT):
        variables[variable_of("start_timeout")] = str(timeout)
    settings = Settings.from_environment(os.environ | variables)
    interfaces = ",".join(options.nics or []) or os.environ.get(variable_of("interfaces"), "")
    return Job(
        options.command,
        options.num_proc,
        directory,
        variables,
        interfaces,
        timeout or None,
        shlex.join(options.command),
        is_elastic,
        not settings.is_stall_check_off,
        settings.grace_seconds,
        settings.checkpoint_dir is not None,
    )


def _check_sizes(options: Namespace) -> None:
    """Check the counts, and replace them with plain ints, which JSON can carry."""
    for name in ("min_num_proc", "max_num_proc", "slots"):
        if (count := vars(options)[name]) is not None:
            vars(options)[name] = whole_count(count, name)
    size = options.num_proc = whole_count(options.num_proc, "num_proc")
    if (options.min_num_proc or size) > size:
        raise ArgumentError(f"--min-np {options.min_num_proc} is more than -np {size}; lower it, or raise -np")
    if (options.max_num_proc or size) < size:
        raise ArgumentError(f"--max-np {options.max_num_proc} is less than -np {size}; raise it, or lower -np")


@contextlib.contextmanager
def open_supervisor(
    job: Job, options: Namespace, console: Console, python: str = sys.executable
) -> Iterator[tuple[Supervisor, Coordinator]]:
    """Create the coordinator and the supervisor for a job whose hosts are local or reached by ssh."""
    if job.is_elastic:
        from horovod.runner._driver.elastic import ElasticOptions, ElasticSupervisor

        elastic = ElasticOptions.from_options(options, python)
        elastic = elastic._replace(connector=SshConnector.from_options(options, python, job.kept_agents))
        with contextlib.closing(Coordinator(new_secret())) as coordinator:
            yield ElasticSupervisor(job, console, coordinator, elastic), coordinator
    else:
        hosts = ListedHosts(options, python, job.kept_agents)
        with contextlib.closing(Coordinator(new_secret(), hosts.listen_address)) as coordinator:
            yield FixedSupervisor(job, console, coordinator, hosts), coordinator
