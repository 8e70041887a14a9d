"""Finding out whether a command can be started as a spare. Any other would run the job a second time."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys

from horovod import _spare, _variables
from horovod.runner._agent.protocol import Start
from horovod.runner._agent.worker import worker_environment

_PYTHON = re.compile(r"python[0-9.]*t?")
_FLAG = re.compile(r"-[bBEIOPqsu]+|-[WX].+")
_FLAGS_WITH_A_VALUE = ("-W", "-X")
_PROBE_SECONDS = 5.0  # The agent sends no heartbeat meanwhile.


def why_no_spare(request: Start) -> str | None:
    """Return the reason, or None if this Python has just shown that it stops before its script when told to."""
    if sys.platform != "linux":
        return "they need Linux"
    environment = worker_environment(request)
    interpreter = _interpreter_of(request.command)
    if interpreter is None or not _is_compiled(interpreter[0], request.directory, environment.get("PATH")):
        return "the command is not `python SCRIPT` or `python -m MODULE`"
    try:
        answer = subprocess.run(
            [*interpreter, "-c", ""],
            cwd=request.directory,
            env=environment | {_variables.SPARE: _spare.PROBE},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{interpreter[0]} did not answer: {error}"
    return None if answer.stdout.endswith(_spare.GREETING) else f"this Roundel is not installed for {interpreter[0]}"


def _interpreter_of(command: list[str]) -> list[str] | None:
    """Return the words before the script or the module, if the command has that form."""
    if not _PYTHON.fullmatch(os.path.basename(command[0])):
        return None
    end = 1
    while end < len(command) and (command[end] in _FLAGS_WITH_A_VALUE or _FLAG.fullmatch(command[end])):
        end += 2 if command[end] in _FLAGS_WITH_A_VALUE else 1
    rest = command[end:]
    return command[:end] if rest and (not rest[0].startswith("-") or (rest[0] == "-m" and rest[1:])) else None


def _is_compiled(program: str, directory: str, search_path: str | None) -> bool:
    """A shell script may be called python too, and do anything with the worker's variables."""
    folders = os.pathsep.join(os.path.join(directory, each) for each in (search_path or os.defpath).split(os.pathsep))
    path = shutil.which(os.path.join(directory, program) if os.sep in program else program, path=folders)
    try:
        with open(path or "", "rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False
