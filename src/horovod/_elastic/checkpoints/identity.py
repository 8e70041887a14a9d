"""Recognizing a job's command, and each of its states, when the job is started again.

[Note: Telling states apart]
A state with no `checkpoint_name` is numbered by the order in which the script runs it. That goes wrong if a restarted
script skips a state, such as a fold that it has finished. So each numbered state records marks: hashes of the lines
that led to it, of the integers and strings in those lines' scopes, and of its own initial values. The marks in which a
script's states differ, such as a loop's variable, must be the same after a restart. If they are not, or if no mark
tells two states apart, the job is refused. The variable of a `for` loop around the call must be the same even if the
folder has only one state so far. Marks never choose a checkpoint.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import linecache
import os
import re
import shlex
import sys
import traceback
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from horovod._errors import ArgumentError
from horovod._settings import RUN_COMMAND

Marks = dict[str, str]

_numbers = itertools.count(1)
_is_numbered: dict[str, bool] = {}  # by the names of this process's states
_MOST_FRAMES = 8
_LOOP = "loop-"  # the prefix of the mark of a loop's variable


def own_command() -> str:
    return os.environ.get(RUN_COMMAND) or shlex.join(sys.argv)


def hash_of_script() -> str:
    with contextlib.suppress(AttributeError, TypeError, OSError):  # The main module may have no file.
        return xxhash.xxh3_64_hexdigest(Path(sys.modules["__main__"].__file__).read_bytes())  # type: ignore[arg-type]
    return ""


def name_for(given: Any) -> str:
    """Check a state's `checkpoint_name`, or give the state the next number."""
    is_valid = isinstance(given, str | int) and re.fullmatch(r"[\w.=-]{1,100}", str(given))
    if given is not None and not is_valid:
        raise ArgumentError(f"checkpoint_name needs up to 100 letters, digits, dots and dashes, not {given!r}.")
    name = str(next(_numbers) if given is None else given)
    if _is_numbered.setdefault(name, given is None) != (given is None):
        raise ArgumentError(
            f"One state has the checkpoint_name {name}, and another has no name and gets that number. Name both."
        )
    return name


def marks_of_caller(initial_values: Mapping[str, str], library: str = "horovod") -> Marks:
    """Call this from hvd.elastic.run, or from inside another `library`. See [Note: Telling states apart]."""
    texts = dict(initial_values)
    in_loops: set[str] = set()
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    inside = {"horovod", library}
    outside = [frame for frame in frames if str(frame.f_globals.get("__name__")).partition(".")[0] not in inside]
    for depth, frame in enumerate(outside[:_MOST_FRAMES]):
        lines = linecache.getlines(frame.f_code.co_filename)
        up_to_call = [line.strip() for line in lines[: frame.f_lineno]] or [""]
        texts[f"{depth}"] = f"{up_to_call[-1]} {up_to_call.count(up_to_call[-1])}"  # A script may repeat a line.
        scalars = {name: value for name, value in dict(frame.f_locals).items() if isinstance(value, int | str)}
        texts |= {f"{depth}.{name}": repr(value) for name, value in scalars.items() if not name.startswith("__")}
        in_loops.update(f"{depth}.{name}" for name in _loop_variables(frame, lines))
        if frame.f_code.co_name == "<module>":
            break
    # Only hashes are stored, since a variable may hold a password.
    return {(_LOOP if key in in_loops else "") + _hashed(key): _hashed(f"{key}={text}") for key, text in texts.items()}


def _loop_variables(frame: types.FrameType, lines: list[str]) -> list[str]:
    """The variables of the `for` loops around the frame's present line."""
    try:
        loops = [node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.For)]
    except (SyntaxError, ValueError):  # The file has changed since it was run.
        return []
    around = [loop for loop in loops if loop.lineno <= frame.f_lineno <= (loop.end_lineno or loop.lineno)]
    return [node.id for loop in around for node in ast.walk(loop.target) if isinstance(node, ast.Name)]


def _hashed(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode(errors="backslashreplace"))


def refuse_mistaken_states(
    root: Path, recorded: Mapping[str, Marks], present: Mapping[str, Marks], how_to_name: str
) -> None:
    """`recorded` has the marks from before this job, and `present` those of the states that it has run, by name."""
    for name in present.keys() & recorded.keys():
        if not _is_same_state(name, recorded, present):
            raise ArgumentError(
                f"This script's state number {name} cannot be shown to be the one that had that number in {root}, as "
                f"when a finished fold is skipped. {how_to_name} The names 1, 2 and so on are those of the checkpoints "
                "that are there."
            )


def _is_same_state(name: str, recorded: Mapping[str, Marks], present: Mapping[str, Marks]) -> bool:
    before, now = recorded[name], present[name]
    telling = {key for key in before.keys() & now.keys() if key.startswith(_LOOP)}
    for marks in recorded, present:
        for other in marks.keys() - {name}:
            differing = {
                key for key in marks[name].keys() & marks[other].keys() if marks[name][key] != marks[other][key]
            }
            if not differing:
                return False
            telling |= differing
    return all(before.get(key) == now.get(key) for key in telling)
