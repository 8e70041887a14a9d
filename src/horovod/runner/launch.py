"""The horovodrun command."""

from __future__ import annotations

import argparse
import contextlib
import errno
import functools
import os
import secrets
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from horovod import _variables
from horovod._errors import ArgumentError
from horovod._installation import HOROVOD_VERSION, roundel_version
from horovod._logging import launcher_logger
from horovod.runner._cli import (
    RAISE_THE_LIMIT,
    describe_idle_flags,
    describe_job,
    open_outputs,
    open_supervisor,
    parse_command_line,
    replace_closed_streams,
    reserve_descriptors,
)
from horovod.runner._driver import Job, JobResult, join_job, outlive_warnings
from horovod.runner._hosts import JoinOptions, KeptAgents
from horovod.runner._output import Console
from horovod.runner._record import as_event

__all__ = ["parse_args", "run_commandline"]

_BAD_INPUT = 2


def run_commandline() -> NoReturn:
    """Run the job that `sys.argv` describes, and exit with its exit code."""
    outlive_warnings()
    if "stdout" in replace_closed_streams():
        launcher_logger(os.environ).warning("stdout is closed, so what is written to it is discarded")
    options = parse_args()
    if options.check_build:
        _print(_describe_build())
        sys.exit(0)
    if options.status or options.list_checkpoints:
        try:
            _answer_query(options)
        except (OSError, ArgumentError) as error:
            sys.exit(f"horovodrun: {error}")
        sys.exit(0)
    try:
        with (
            contextlib.closing(Console(timestamps=options.prefix_output_with_timestamp)) as console,
            contextlib.ExitStack() as outputs,
        ):
            try:
                result = _make_page(options) if options.from_record is not None else _run(options, console, outputs)
            except KeyboardInterrupt:
                result = JobResult(128 + signal.SIGINT)
            except ArgumentError as error:
                result = JobResult(_BAD_INPUT, str(error))
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):
                    raise
                result = JobResult(1, f"the launcher has too many open files; {RAISE_THE_LIMIT}")
            console.journal.outcome = result.exit_code, result.message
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


def _make_page(options: argparse.Namespace) -> JobResult:
    from horovod.runner._cli.report_file import write_from_record

    write_from_record(Path(options.from_record), Path(options.report_file))
    return JobResult()


def _run(options: argparse.Namespace, console: Console, outputs: contextlib.ExitStack) -> JobResult:
    reserve_descriptors(0 if options.coordinator else options.num_proc)
    job = describe_job(options)._replace(is_interactive=True)
    console.configure_log(job.variables)
    if options.output_filename:
        console.copy_to(options.output_filename, job.size)
    if options.output_ranks is not None:
        if not job.is_elastic and max(options.output_ranks) >= job.size:
            raise ArgumentError(
                f"--output-ranks names rank {max(options.output_ranks)}, and the last is {job.size - 1}"
            )
        console.show_only(options.output_ranks)
    # With --coordinator, every host has the same flags and perhaps the same disk, so only the leader acts on these.
    before_leading = functools.cache(lambda: open_outputs(job, options, console, outputs))
    with contextlib.closing(KeptAgents()) as kept:
        job = job._replace(kept_agents=None if options.spares is False else kept)
        result = _run_with_restarts(job, options, console, before_leading)
    # A job that failed may have ended before a flag's turn came.
    has_led_to_the_end = console.journal.attempts and not result.exit_code
    if has_led_to_the_end and (idle_flags := describe_idle_flags(job, options, console.journal.effects)):
        console.log.warning(idle_flags)
    return result


def _run_with_restarts(
    job: Job, options: argparse.Namespace, console: Console, before_leading: Callable[[], None]
) -> JobResult:
    """Run the job until it succeeds, ends for good, or has used up its --max-restarts. Return the last result."""
    restarts, most, launch_id = 0, options.max_restarts, secrets.token_hex(8)
    while True:
        variables = job.variables | {_variables.RESTART_COUNT: str(restarts), _variables.LAUNCH_ID: launch_id}
        attempt = job._replace(variables=variables, is_restart=restarts > 0, may_restart=restarts < most)
        result = _run_once(attempt, options, console, before_leading)
        if not result.exit_code or result.is_final or restarts == most:
            return result
        restarts += 1
        console.log.error(result.message)
        console.log.warning(f"restart {restarts} of {most}: starting the whole job again", extra=as_event("restart"))


def _run_once(job: Job, options: argparse.Namespace, console: Console, before_leading: Callable[[], None]) -> JobResult:
    if options.coordinator:
        return join_job(job, JoinOptions.from_options(options), console, before_leading)
    before_leading()
    with open_supervisor(job, options, console) as (supervisor, _):
        return supervisor.run()


def _answer_query(options: argparse.Namespace) -> None:
    if options.status:
        from horovod.runner._cli.status_query import show_status

        show_status(options.json, bool(options.watch), _print)
    else:
        from horovod.runner._cli.checkpoint_list import describe_checkpoints

        _print(describe_checkpoints(Path(options.list_checkpoints)))


def _print(text: str) -> None:
    try:
        sys.stdout.buffer.write(os.fsencode(f"{text}\n"))
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would try the write again as it exits.
        sys.exit(f"horovodrun: cannot write to stdout: {error.strerror}")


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
