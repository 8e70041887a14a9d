"""The horovodrun command."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from horovod.runner._console import Console
from horovod.runner._supervisor import Supervisor

__all__ = ["parse_args", "run_commandline"]

_EXAMPLE = "horovodrun -np 2 python train.py"


def run_commandline() -> NoReturn:
    """Run the job that `sys.argv` describes, and exit with its exit code."""
    arguments = parse_args()
    try:
        with contextlib.closing(Console()) as console:
            supervisor = Supervisor(arguments.command, arguments.num_proc, console)
            with _stop_signals_sent_to(supervisor.interrupt):
                exit_code = supervisor.run()
    except KeyboardInterrupt:
        exit_code = 128 + signal.SIGINT
    sys.exit(exit_code)


def parse_args() -> argparse.Namespace:
    """Read `sys.argv`. A bad command line is explained on stderr and exits with code 2."""
    parser = argparse.ArgumentParser(
        prog="horovodrun",
        description="Run a command as the ranks of one training job.",
        epilog=f"example: {_EXAMPLE}",
    )
    parser.add_argument("-np", "--num-proc", type=_process_count, metavar="N", help="how many ranks to start")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each rank runs; no shell reads it")
    arguments = parser.parse_args()
    if arguments.command[:1] == ["--"]:
        del arguments.command[0]
    if arguments.num_proc is None:
        parser.error(f"-np is required: put the number of ranks before the command, as in `{_EXAMPLE}`")
    if not arguments.command or not arguments.command[0]:
        parser.error(f"no command to run: put it after the options, as in `{_EXAMPLE}`")
    return arguments


def _process_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of ranks, at least 1, not {text!r}; try `{_EXAMPLE}`")
    return int(text)


@contextlib.contextmanager
def _stop_signals_sent_to(receiver: Callable[[int], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks for the job to outlive its terminal.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda received, _frame: receiver(received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
