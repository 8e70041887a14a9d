"""The horovodrun command."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from typing import NoReturn

from horovod._errors import ArgumentError
from horovod.runner._arguments import parse
from horovod.runner._build import describe_build
from horovod.runner._console import Console
from horovod.runner._job import Verdict, describe_job
from horovod.runner._status import describe_jobs
from horovod.runner._supervision import supervision

__all__ = ["parse_args", "run_commandline"]

_BAD_INPUT = 2


def run_commandline() -> NoReturn:
    """Run the job that `sys.argv` describes, and exit with its exit code."""
    options = parse_args()
    if options.check_build:
        print(describe_build())
        sys.exit(0)
    if options.status:
        _show_status()
    try:
        with contextlib.closing(Console(timestamps=options.prefix_output_with_timestamp)) as console:
            try:
                verdict = _run(options, console)
            except ArgumentError as error:
                verdict = Verdict(_BAD_INPUT, str(error))
            if verdict.message:
                console.say(verdict.message)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(verdict.exit_code)


def parse_args() -> argparse.Namespace:
    """Read `sys.argv` and any config file. Bad input is explained on stderr and exits with code 2."""
    try:
        return parse()
    except ArgumentError as error:
        print(f"horovodrun: {error}", file=sys.stderr)
        sys.exit(_BAD_INPUT)


def _run(options: argparse.Namespace, console: Console) -> Verdict:
    job = describe_job(options)
    if options.output_filename:
        console.copy_to(options.output_filename, job.size)
    if options.coordinator:
        from horovod.runner._joining import take_part
        from horovod.runner._meeting import Meeting

        return take_part(job, Meeting.from_options(options), console)
    with supervision(job, options, console) as (supervisor, _):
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
