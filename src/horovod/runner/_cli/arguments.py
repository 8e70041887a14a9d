"""Reading the command line of horovodrun."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence

from horovod._logging import launcher_logger
from horovod.runner._cli.flags import EXAMPLE, build_parser
from horovod.runner._cli.tunables import to_variables

# Horovod has none of these, so a short form that names one of Horovod's flags means that flag.
_OWN_FLAGS = re.compile(
    r"--((no-)?(checks|watch|detect-nan|start-afresh|spares)|checkpoint-.*|grace-seconds|max-restarts|output-ranks"
    r"|resume-from|changed-settings|list-checkpoints|json|report-file|from-record|metrics-port)"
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
            is_overruled = name == "log_level" and options.verbose and value.upper() not in ("TRACE", "DEBUG")
            if getattr(options, name, None) is None and not is_overruled:
                setattr(options, name, value)
    return options
