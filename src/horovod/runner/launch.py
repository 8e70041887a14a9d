"""The horovodrun command."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from typing import NoReturn

from horovod._errors import ArgumentError
from horovod._installation import HOROVOD_VERSION, roundel_version
from horovod._logging import launcher_logger
from horovod.runner._cli import describe_job, open_supervisor, parse_command_line
from horovod.runner._driver import JobResult, describe_jobs, join_job
from horovod.runner._hosts import JoinOptions
from horovod.runner._output import Console

__all__ = ["parse_args", "run_commandline"]

_BAD_INPUT = 2


def run_commandline() -> NoReturn:
    """Run the job that `sys.argv` describes, and exit with its exit code."""
    options = parse_args()
    if options.check_build:
        print(_describe_build())
        sys.exit(0)
    if options.status:
        _show_status()
    try:
        with contextlib.closing(Console(timestamps=options.prefix_output_with_timestamp)) as console:
            try:
                result = _run(options, console)
            except ArgumentError as error:
                result = JobResult(_BAD_INPUT, str(error))
            if result.message:
                console.log.critical(result.message)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(result.exit_code)


def parse_args() -> argparse.Namespace:
    """Read `sys.argv` and any config file. Bad input is explained on stderr and exits with code 2."""
    try:
        return parse_command_line()
    except ArgumentError as error:
        launcher_logger(os.environ).critical(str(error))
        sys.exit(_BAD_INPUT)


def _run(options: argparse.Namespace, console: Console) -> JobResult:
    job = describe_job(options)
    console.configure_log(job.variables)
    if options.output_filename:
        console.copy_to(options.output_filename, job.size)
    if options.coordinator:
        return join_job(job, JoinOptions.from_options(options), console)
    with open_supervisor(job, options, console) as (supervisor, _):
        return supervisor.run()


def _show_status() -> NoReturn:
    try:
        jobs = describe_jobs()
    except OSError as error:
        sys.exit(f"horovodrun: {error}")
    if not jobs:
        sys.exit("horovodrun: no job of yours is running on this host; ask on the host where it was launched")
    sys.stdout.buffer.write(os.fsencode("\n\n".join(jobs) + "\n"))
    sys.exit(0)


def _describe_build() -> str:
    """List what can be used, in Horovod's layout, because scripts search it for lines such as `[X] PyTorch`."""
    from horovod.common import util

    has_torch = util.extension_available("torch")
    gloo, nccl = has_torch and util.gloo_built(), has_torch and bool(util.nccl_built())
    sections = {
        "Frameworks": {"TensorFlow": util.extension_available("tensorflow"), "PyTorch": has_torch, "MXNet": False},
        "Controllers": {"MPI": False, "Gloo": gloo},
        "Tensor Operations": {"NCCL": nccl, "DDL": False, "CCL": False, "MPI": False, "Gloo": gloo},
    }
    lines = [f"Horovod v{HOROVOD_VERSION}: Roundel {roundel_version()}"]
    for title, parts in sections.items():
        lines += ["", f"Available {title}:", *(f"    [{'X' if has else ' '}] {name}" for name, has in parts.items())]
    return "\n".join(lines)
