"""What a job is, wherever its hosts come from."""

from __future__ import annotations

import os
import shlex
from argparse import Namespace
from collections.abc import Mapping
from typing import NamedTuple

from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod._settings import REPORT
from horovod.runner._tunables import amount, switch, to_variables


class Job(NamedTuple):
    command: list[str]
    size: int
    directory: str
    variables: dict[str, str]
    interfaces: str = ""
    start_timeout: float | None = None
    verbose: bool = False
    title: str = ""  # for --status
    is_elastic: bool = False
    checks_stalls: bool = True


class Verdict(NamedTuple):
    """How a job ended, and through which worker's fault."""

    exit_code: int = 0
    message: str = ""
    worker: int | None = None


def describe_job(options: Namespace) -> Job:
    """Raises ArgumentError for options that do not fit together."""
    _check_sizes(options)
    sources = [name for name in ("hosts", "hostfile", "host_discovery_script", "coordinator") if vars(options)[name]]
    if len(sources) > 1:
        raise ArgumentError(f"--{' and --'.join(sources).replace('_', '-')} each say where the hosts are; give one")
    is_elastic = bool(options.host_discovery_script or options.min_num_proc)
    if is_elastic and options.coordinator:
        raise ArgumentError("an elastic job starts its hosts over ssh; leave out --min-np, or use -H for --coordinator")
    if not options.coordinator and (options.num_hosts or options.host_rank is not None or options.secret_file):
        raise ArgumentError("--num-hosts, --host-rank and --secret-file need --coordinator HOST:PORT")
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        raise ArgumentError("the working directory no longer exists; change to one that does") from None
    variables = to_variables(vars(options))
    if options.report:
        variables[REPORT] = "1"
    if options.tcp_flag:
        variables["NCCL_IB_DISABLE"] = "1"
    if timeout := options.start_timeout or seconds_from_environment("HOROVOD_START_TIMEOUT"):
        variables["HOROVOD_START_TIMEOUT"] = str(timeout)
    interfaces = ",".join(options.nics or []) or os.environ.get("HOROVOD_GLOO_IFACE", "")
    return Job(
        options.command,
        options.num_proc,
        directory,
        variables,
        interfaces,
        timeout,
        bool(options.verbose),
        shlex.join(options.command),
        is_elastic,
        _checks_stalls(os.environ | variables),
    )


def _checks_stalls(variables: Mapping[str, str]) -> bool:
    try:
        return not switch(variables.get("HOROVOD_STALL_CHECK_DISABLE", "").strip() or "0")
    except ValueError as error:
        raise ArgumentError(f"HOROVOD_STALL_CHECK_DISABLE {error}") from None


def _check_sizes(options: Namespace) -> None:
    """Also makes them plain ints, which JSON can carry."""
    for name in ("min_num_proc", "max_num_proc", "slots"):
        if (count := vars(options)[name]) is not None:
            vars(options)[name] = whole_count(count, name)
    size = options.num_proc = whole_count(options.num_proc, "num_proc")
    if (options.min_num_proc or size) > size:
        raise ArgumentError(f"--min-np {options.min_num_proc} is more than -np {size}; lower it, or raise -np")
    if (options.max_num_proc or size) < size:
        raise ArgumentError(f"--max-np {options.max_num_proc} is less than -np {size}; raise it, or lower -np")


def seconds_from_environment(variable: str) -> float | None:
    try:
        return amount(os.environ.get(variable, "").strip() or "0") or None
    except ValueError as error:
        raise ArgumentError(f"{variable} {error}") from None
