"""The flags of horovodrun, grouped by task as `--help` shows them."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Callable
from typing import Any

from horovod._control.rpc import LOOPBACK
from horovod._installation import HOROVOD_VERSION
from horovod._settings import FOLDER, NUMBER, SWITCH, TIME_LIMIT, Parser, whole_number
from horovod.runner._cli.tunables import TUNABLES
from horovod.runner._hosts import MOST_RANKS

EXAMPLE = "horovodrun -np 2 python train.py"
_TUNABLES = {f"--{tunable.flag}": tunable for tunable in TUNABLES}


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


class _Group:
    """The flags for one task. Each is described with what happens without it."""

    def __init__(self, parser: argparse.ArgumentParser, title: str, description: str | None = None) -> None:
        self._group = parser.add_argument_group(title, description)

    def add(self, flags: str, effect: str, otherwise: str | None, **options: Any) -> None:
        """A flag that reaches the workers as a variable takes its type from the table of those."""
        if flags in _TUNABLES:
            options = _options_of(flags) | options
        described = effect if otherwise is None else f"{effect} (default: {otherwise})"
        self._group.add_argument(*flags.split(), help=described, **options)


def _options_of(flag: str) -> dict[str, Any]:
    read = _TUNABLES[flag].read
    return {"action": argparse.BooleanOptionalAction} if read is SWITCH else {"type": _typed(read)}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="horovodrun",
        allow_abbrev=False,
        usage="horovodrun -np N [options] command ...",
        description=f"Run a command as the ranks of one training job, as in `{EXAMPLE}`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for add_flags in (_starting, _hosts, _elastic, _checkpoints, _problems, _measuring, _output, _tuning, _queries):
        add_flags(parser)
    _without_effect(parser)
    return parser


def _starting(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "start a job").add
    add("command", "what each rank runs; no shell reads it", None, nargs=argparse.REMAINDER)
    add("-np --num-proc", "how many ranks to start", None, type=_typed(_size), metavar="N")
    add("--config-file", "YAML settings; flags win over it", "none", metavar="FILE")
    add("--start-timeout", "the wait for hosts, and then for hvd.init()", "600, and 30 for ssh hosts", **_SECONDS)


def _hosts(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "use several hosts, by ssh").add
    add("-H --hosts", "the hosts, each with its number of slots", "this host", metavar="HOST:SLOTS,...")
    add("-hostfile --hostfile", "the same, from lines of `host slots=N`", "none", metavar="FILE")
    add("--slots-per-host", "the slots of a host that is given none", "1", dest="slots", **_COUNT)
    add("-p --ssh-port", "sshd's port", "ssh's own", type=_typed(whole_number(1, 65535)), metavar="PORT")
    add("-i --ssh-identity-file", "the private key for ssh", "ssh's own", metavar="FILE")
    names: dict[str, Any] = {"dest": "nics", "action": "append", "metavar": "NAME,..."}
    add("--network-interface --network-interfaces", "each host uses the first that it has", "found by trying", **names)
    add("--tcp", "keep NCCL off InfiniBand", "off", dest="tcp_flag", **_FLAG)

    add = _Group(parser, "use several hosts, without ssh", "Run the same command on each host.").add
    add("--coordinator", "where the hosts meet: the address of one of them", "use ssh", metavar="HOST:PORT")
    add("--num-hosts", "how many hosts run this command", "none", **_COUNT)
    number: dict[str, Any] = {"type": _typed(whole_number()), "metavar": "K"}
    add("--host-rank", "this host's place; 0 is the coordinator", "found from the address", **number)
    add("--secret-file", "holds the job's secret", "ROUNDEL_SECRET has it", metavar="FILE")


def _elastic(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "go on as workers come and go", "The script must train under hvd.elastic.run.").add
    add("--min-np --min-num-proc", "the fewest ranks to go on with", "-np", dest="min_num_proc", **_COUNT)
    add("--max-np --max-num-proc", "the most ranks to grow to", "no limit", dest="max_num_proc", **_COUNT)
    add("--host-discovery-script", "prints a host:slots line for each host, every second", "none", metavar="FILE")
    add("--elastic-timeout", "how long to wait for enough slots", "600", **_SECONDS)
    add("--reset-limit", "the most changes of ranks to allow", "no limit", type=_typed(whole_number()), metavar="N")
    bounds: dict[str, Any] = {"dest": "cooldown_range", "type": _typed(NUMBER), "nargs": 2, "metavar": "SECONDS"}
    add("--blacklist-cooldown-range", "the least and most time before a failed host is used again", "never", **bounds)


def _checkpoints(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "restart and resume").add
    restarts: dict[str, Any] = {"type": _typed(whole_number()), "default": 0, "metavar": "N"}
    add("--max-restarts", "how often to start the whole job again after a failure", "0", **restarts)
    spares = "keep processes that have done the script's imports, for quick restarts and replacements"
    add("--spares", spares, "on", action=argparse.BooleanOptionalAction)
    kept = "keep checkpoints of an elastic state, a Trainer or Lightning here, and resume from them"
    add("--checkpoint-dir", kept, "none", metavar="FOLDER")
    add("--checkpoint-every", "the time between checkpoints", "300", metavar="SECONDS")
    add("--keep-checkpoints", "how many of the newest checkpoints to keep", "2", metavar="N")
    add("--keep-best", "also keep the best by a value of the state, such as val_loss:min", "none", metavar="NAME:WAY")
    add("--start-afresh", "begin a new run in the folder, and leave its checkpoints as they are", "off")
    add("--resume-from", "begin a new run from this checkpoint", "the folder's newest", metavar="CHECKPOINT")
    add("--weights-from", "begin a new run with only the weights of this checkpoint", "none", metavar="CHECKPOINT")
    changed = "at a resume, use the script's changed settings or the checkpoint's"
    add("--changed-settings", changed, "use the new where that is safe, and else refuse", metavar="new|saved")
    add("--grace-seconds", "how long the workers have to save when the job is stopped", "30", metavar="SECONDS")


def _problems(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "find hangs and mistakes").add
    add("--stall-check", "look for deadlocks, late ranks and frozen workers", "on")
    add("--stall-check-warning-time-seconds", "warn of a rank that is this late", "60", metavar="SECONDS")
    add("--stall-check-shutdown-time-seconds", "give up on a rank that is this late", "never", metavar="SECONDS")
    add("--checks", "check for mistakes such as replicas that differ", "on")
    add("--detect-nan", "end the job at the first NaN or infinite gradient, with its rank, parameter and step", "off")
    add("--watch", "diagnose a torch.distributed script too, on any back end", "on")


def _measuring(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "find where the time goes").add
    add("--report", "end with a table of where the time went, and what would help most", "off", **_FLAG)
    add("--report-file", "end by writing that as a web page, with each rank's steps", "none", metavar="FILE")
    place = _typed(Parser(_listening_place, "a port, or an address and a port, such as 9400 or 0.0.0.0:9400"))
    served = "serve Prometheus metrics, on loopback unless an address is given"
    add("--metrics-port", served, "off", type=place, metavar="[ADDRESS:]PORT")
    add("--timeline-filename", "write a Chrome trace of all ranks", "none", metavar="FILE")
    add("--timeline-mark-cycles", "mark in it the negotiation cycles that match an operation", "off")


def _output(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "choose the output").add
    ranks = _typed(Parser(_rank_list, "ranks such as 0 or 0,4-7"))
    add("--output-ranks", "show only these ranks' stdout, and every rank's stderr", "all", type=ranks, metavar="RANKS")
    add("--output-filename", "also keep each rank's output, and a record of the job", "none", metavar="FOLDER")
    add("-prefix-timestamp --prefix-output-with-timestamp", "put the time before each line", "off", **_FLAG)
    add("--verbose", "log each step of the start, as --log-level INFO does", "off", **_FLAG)
    add("--log-level", "TRACE, DEBUG, INFO, WARNING, ERROR or FATAL", "WARNING", metavar="LEVEL")
    add("--log-hide-timestamp", "leave the time out of log messages", "on, except at DEBUG and TRACE")
    same: dict[str, Any] = {"dest": "log_hide_timestamp", "action": "store_const"}
    add("--log-with-timestamp", "the same as --no-log-hide-timestamp", None, const=False, **same)
    add("--log-without-timestamp", "the same as --log-hide-timestamp", None, const=True, **same)


def _tuning(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "tune horovod.torch's DistributedOptimizer").add
    add("--fusion-threshold-mb", "the size of a bucket of gradients", "chosen from the model", metavar="MIB")
    add("--autotune", "try several ways of bucketing, and keep the quickest", "off")
    add("--autotune-log-file", "where to write each way's step time", "none", metavar="FILE")
    add("--autotune-warmup-samples", "how many samples to skip first", "1", metavar="N")
    add("--autotune-steps-per-sample", "how many steps to time each way for", "10", metavar="N")


def _queries(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "look at jobs, without starting one").add
    add("--status", "show each rank of your jobs on this host; with --watch, redraw that until Ctrl-C", None, **_FLAG)
    add("--json", "with --status, print JSON", None, **_FLAG)
    add("--from-record", "make the page of --report-file from an earlier --output-filename", None, metavar="FOLDER")
    add("--list-checkpoints", "show each checkpoint, and check its files", None, type=_typed(FOLDER), metavar="FOLDER")
    add("-cb --check-build", "list the frameworks and transports that can be used", None, **_FLAG)
    add("-v --version", "print the Horovod API level", None, action="version", version=HOROVOD_VERSION)


def _without_effect(parser: argparse.ArgumentParser) -> None:
    """Accept the rest of Horovod's flags, and list them together."""
    flags = {flag: _options_of(flag) for flag in _TUNABLES if flag not in parser._option_string_actions}
    flags |= {f"--{name}": _FLAG | {"dest": f"use_{name}"} for name in ("gloo", "mpi", "jsrun")}
    flags |= {"--disable-cache": _FLAG, "--mpi-args": {}, "--binding-args": {}}
    for flag, options in flags.items():
        parser.add_argument(flag, help=argparse.SUPPRESS, **options)
    parser.epilog = textwrap.fill(f"These flags of Horovod's do nothing: {' '.join(flags)}", 79, break_on_hyphens=False)
