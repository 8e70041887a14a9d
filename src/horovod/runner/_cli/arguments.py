"""The command line of horovodrun."""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from horovod._control.rpc import LOOPBACK
from horovod._installation import HOROVOD_VERSION
from horovod._logging import launcher_logger
from horovod._settings import FOLDER, NUMBER, SWITCH, TIME_LIMIT, Parser, whole_number
from horovod.runner._cli.tunables import TUNABLES, to_variables
from horovod.runner._hosts import MOST_RANKS

EXAMPLE = "horovodrun -np 2 python train.py"
_EFFECTS = {
    "watch": "watch a torch.distributed script for hangs, mistakes and slow ranks (on by default); "
    "with --status, redraw the table until Ctrl-C",
    "checks": "check for mistakes such as replicas that differ (on by default)",
    "checkpoint-dir": "keep the last commit of hvd.elastic.run in this folder, and resume from it",
    "checkpoint-every": "the seconds between checkpoints (default 300)",
    "keep-checkpoints": "how many of the newest checkpoints to keep (default 2)",
    "keep-best": "also keep the checkpoint with the best value in the state, such as val_loss:min",
    "start-afresh": "begin a new run in the folder, and leave its checkpoints as they are",
    "resume-from": "begin a new run from this checkpoint",
    "weights-from": "begin a new run with only the weights of this checkpoint",
    "changed-settings": "at a resume, use the script's changed settings (new) or the checkpoint's (saved)",
    "grace-seconds": "how long the workers have to save when the job is stopped (default 30)",
    "detect-nan": "end the job at the first NaN or infinite gradient, with its rank, parameter and step",
    "fusion-threshold-mb": "the size of a bucket of gradients",
    "autotune": "try several ways of bucketing, and keep the quickest",
    "autotune-log-file": "where to write each way's step time",
    "autotune-warmup-samples": "how many samples to skip first",
    "autotune-steps-per-sample": "how many steps to time each way for",
    "timeline-filename": "write a Chrome trace of all ranks",
    "timeline-mark-cycles": "mark in it the negotiation cycles that match an operation",
    "stall-check": "look for deadlocks, late ranks and frozen workers (default: on)",
    "stall-check-warning-time-seconds": "warn of a rank that is this late (default: 60)",
    "stall-check-shutdown-time-seconds": "give up on a rank that is this late (default: never)",
    "log-level": "the least severe messages to show: TRACE, DEBUG, INFO, WARNING (default), ERROR or FATAL",
    "log-hide-timestamp": "leave the time out of log messages (default: shown at DEBUG and TRACE)",
}


def _typed(read: Parser | Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _size(text: str) -> int:
    size: int = whole_number(1)(text)
    if size > MOST_RANKS:
        raise ValueError(f"a job has at most {MOST_RANKS:,} ranks")
    return size


def _rank_list(text: str) -> set[int]:
    ranks: set[int] = set()
    for part in text.split(","):
        first, dash, last = part.partition("-")
        low = whole_number(0, MOST_RANKS)(first.strip())
        ranks.update(range(low, whole_number(low, MOST_RANKS)(last.strip()) + 1) if dash else [low])
    return ranks


def _listening_place(text: str) -> tuple[str, int]:
    address, colon, port = text.rpartition(":")
    is_bracketed = address.startswith("[") and address.endswith("]")
    if colon and (not address.strip("[]") or (":" in address and not is_bracketed)):
        raise ValueError(text)
    return address.strip("[]") or LOOPBACK, whole_number(0, 65535)(port)


_COUNT: dict[str, Any] = {"type": _typed(whole_number(1)), "metavar": "N"}
_SECONDS: dict[str, Any] = {"type": _typed(TIME_LIMIT), "metavar": "SECONDS"}
_FLAG: dict[str, Any] = {"action": "store_true"}


# Horovod has none of these, so a short form that names one of Horovod's flags means that flag.
_OWN_FLAGS = re.compile(
    r"--((no-)?(checks|watch|detect-nan|start-afresh|spares)|checkpoint-.*|grace-seconds|max-restarts|output-ranks|resume-from"
    r"|changed-settings|list-checkpoints|json|report-file|from-record|metrics-port)"
)


def _spelled_out(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    """Complete the launcher's abbreviated flags. argparse would also try that on the flags of the user's command."""
    while unknown := parser.parse_known_args(words)[1]:
        start, equals, value = unknown[0].partition("=")
        flags = {action: flag for flag, action in parser._option_string_actions.items() if flag.startswith(start)}
        found = [flag for flag in flags.values() if not _OWN_FLAGS.fullmatch(flag)] or list(flags.values())
        if not start.startswith("--") or not found or start in found:
            break
        if len(found) > 1:
            parser.error(f"ambiguous option: {start} could match {', '.join(found)}")
        words[words.index(unknown[0])] = found[0] + equals + value
    return words


def parse_command_line(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = build_parser()
    options = parser.parse_args(_spelled_out(parser, list(sys.argv[1:] if words is None else words)))
    if options.json and not options.status:
        parser.error("--json goes with --status")
    if options.from_record is not None and (not options.report_file or options.command):
        parser.error("--from-record runs no job; use it as in `horovodrun --report-file run.html --from-record logs`")
    if options.check_build or options.status or options.list_checkpoints or options.from_record is not None:
        return options
    if options.command[:1] == ["--"]:
        del options.command[0]
    if options.num_proc is None:
        parser.error(f"-np is required: put the number of ranks before the command, as in `{EXAMPLE}`")
    if not options.command or not options.command[0]:
        parser.error(f"no command to run: put it after the options, as in `{EXAMPLE}`")
    if options.config_file:
        from horovod.runner._cli.config_file import read_config

        log = launcher_logger(os.environ | to_variables(vars(options)))
        for name, value in read_config(options.config_file, log).items():
            if getattr(options, name, None) is None:
                setattr(options, name, value)
    return options


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="horovodrun",
        allow_abbrev=False,
        usage="horovodrun -np N [options] command ...",
        description="Run a command as the ranks of one training job.",
        epilog=f"example: {EXAMPLE}",
    )
    add: Callable[..., Any] = parser.add_argument
    add("-np", "--num-proc", type=_typed(_size), metavar="N", help="how many ranks to start")
    add("-v", "--version", action="version", version=HOROVOD_VERSION, help="print the Horovod API level")
    add("-cb", "--check-build", **_FLAG, help="list the frameworks and transports that can be used")
    add("--status", **_FLAG, help="show each rank of your running jobs on this host")
    add("--json", **_FLAG, help="with --status, print JSON")
    add("--list-checkpoints", type=_typed(FOLDER), metavar="FOLDER", help="show each checkpoint, and check its files")
    add("--report", **_FLAG, help="end with a table of where the time went, and what would help most")
    add("--report-file", metavar="FILE", help="end by writing that as a web page, with each rank's steps over time")
    add("--from-record", metavar="FOLDER", help="make that page from an earlier job's --output-filename")
    place = _typed(Parser(_listening_place, "a port, or an address and a port, such as 9400 or 0.0.0.0:9400"))
    add("--metrics-port", type=place, metavar="[ADDRESS:]PORT", help="serve Prometheus metrics, by default on loopback")
    add("--config-file", metavar="FILE", help="YAML settings; flags win over it")
    add("--start-timeout", **_SECONDS, help="how long to wait for hosts, and then for hvd.init()")
    restarts = {"type": _typed(whole_number()), "default": 0, "metavar": "N"}
    add("--max-restarts", **restarts, help="how often to start the whole job again after a failure (default 0)")
    spares = "keep processes that have done the script's imports, for quick restarts and replacements (on by default)"
    add("--spares", action=argparse.BooleanOptionalAction, help=spares)
    ranks = {"type": _typed(Parser(_rank_list, "ranks such as 0 or 0,4-7")), "metavar": "RANK,..."}
    add("--output-ranks", **ranks, help="show only these ranks' stdout; every rank's stderr is still shown")
    add("--output-filename", metavar="FOLDER", help="also keep each rank's output, and a record of the job")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", **_FLAG, help="put the time before each line")
    add("--verbose", **_FLAG, help="log each step of the start, as --log-level INFO does")
    add("command", nargs=argparse.REMAINDER, help="what each rank runs; no shell reads it")

    add = parser.add_argument_group("hosts").add_argument
    add("-H", "--hosts", metavar="HOST:SLOTS,...", help="the hosts to reach by ssh")
    add("-hostfile", "--hostfile", metavar="FILE", help="the same, from lines of `host slots=N`")
    add("--slots-per-host", dest="slots", **_COUNT, help="the slots of a host that is given none")
    add("-p", "--ssh-port", type=_typed(whole_number(1, 65535)), metavar="PORT", help="sshd's port")
    add("-i", "--ssh-identity-file", metavar="FILE", help="the private key for ssh")
    interfaces: dict[str, Any] = {"dest": "nics", "action": "append", "metavar": "NAME,..."}
    add("--network-interface", "--network-interfaces", **interfaces, help="each host uses the first that it has")

    add = parser.add_argument_group("without ssh", "run the same command on each host").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where the hosts meet: the address of one of them")
    add("--num-hosts", **_COUNT, help="how many hosts run this command")
    add("--host-rank", type=_typed(whole_number()), metavar="K", help="this host's place; 0 is the coordinator")
    add("--secret-file", metavar="FILE", help="holds the job's secret, in place of ROUNDEL_SECRET")

    add = parser.add_argument_group("elastic").add_argument
    add("--min-np", "--min-num-proc", dest="min_num_proc", **_COUNT, help="the fewest ranks to go on with")
    add("--max-np", "--max-num-proc", dest="max_num_proc", **_COUNT, help="the most ranks to grow to")
    add("--host-discovery-script", metavar="FILE", help="prints a host:slots line for each host; run every second")
    add("--elastic-timeout", **_SECONDS, help="how long to wait for enough slots (default 600)")
    add("--reset-limit", type=_typed(whole_number()), metavar="N", help="the most changes of membership to allow")
    cooldown = "the least and most time before a failed host gets a new worker (default: never)"
    two_numbers: dict[str, Any] = {"type": _typed(NUMBER), "nargs": 2, "metavar": "SECONDS"}
    add("--blacklist-cooldown-range", dest="cooldown_range", **two_numbers, help=cooldown)

    _add_tunables(parser.add_argument_group("Horovod's settings", "see docs/launcher.md").add_argument)
    return parser


def _add_tunables(add: Callable[..., Any]) -> None:
    for tunable in TUNABLES:
        effect = _EFFECTS.get(tunable.flag, "ignored")
        if tunable.read is SWITCH:
            add(f"--{tunable.flag}", action=argparse.BooleanOptionalAction, help=effect)
        else:
            add(f"--{tunable.flag}", type=_typed(tunable.read), metavar="VALUE", help=effect)
    timestamp = functools.partial(add, dest="log_hide_timestamp", action="store_const")
    timestamp("--log-with-timestamp", const=False)
    timestamp("--log-without-timestamp", const=True)
    add("--tcp", dest="tcp_flag", **_FLAG, help="keep NCCL off InfiniBand")
    for name in ("gloo", "mpi", "jsrun"):
        add(f"--{name}", dest=f"use_{name}", **_FLAG)
    add("--disable-cache", **_FLAG)
    add("--mpi-args", metavar="VALUE")
    add("--binding-args", metavar="VALUE")
