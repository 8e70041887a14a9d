"""horovodrun --status: each launcher answers on a unix socket, in a folder that only its owner can enter."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import stat
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from horovod._control import EventLoop

STATUS_VERSION = 1  # of `--status --json`, and of a launcher's answer
_ANSWER_SECONDS = 5.0
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_ATTEMPTS = 5


def ask_jobs() -> list[dict[str, Any]]:
    """Return the status of each of this user's jobs on this host. Raises OSError if their folder cannot be trusted."""
    folder = _folder()
    try:
        _check(folder)
    except FileNotFoundError:
        return []
    answers = [answer for path in sorted(folder.glob("*.sock")) if (answer := _ask(path))]
    _remove_if_empty(folder)
    return answers


@contextlib.contextmanager
def serve_status(describe: Callable[[], dict[str, Any]], warn: Callable[[str], None]) -> Iterator[None]:
    """Answer status queries for a job. If the socket cannot be created, warn and let the job run without it."""
    with contextlib.ExitStack() as stack:
        try:
            listener = _listen(stack)
        except OSError as error:
            warn(f"--status will not show this job: {error}")
        else:
            loop = stack.enter_context(contextlib.closing(EventLoop()))
            loop.add_reader(listener, lambda: _answer(listener, describe))
            loop.start_thread("roundel-status")
        yield


def _folder() -> Path:
    # TMPDIR is not used, because a scheduler sets it differently for each job.
    return Path(os.environ.get("ROUNDEL_STATUS_DIR") or "/tmp", f"roundel-{os.geteuid()}").absolute()


def _check(folder: Path) -> None:
    facts = folder.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.geteuid() or facts.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder of yours with mode 700; remove it, or set ROUNDEL_STATUS_DIR")


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _listen(stack: contextlib.ExitStack) -> socket.socket:
    folder, listener = _folder(), stack.enter_context(socket.socket(socket.AF_UNIX))
    draft = folder / f"{os.getpid()}-{os.urandom(3).hex()}"
    path = draft.with_suffix(".sock")
    for attempt in reversed(range(_ATTEMPTS)):
        try:
            with contextlib.suppress(FileExistsError):
                folder.mkdir(0o700)
            _check(folder)
            stack.callback(_remove_if_empty, folder)
            listener.bind(str(draft))
            break
        except FileNotFoundError:  # A job that has just ended removed the empty folder.
            if not attempt:
                raise
            time.sleep(0.001)
    listener.listen()
    # The socket gets its final name only once it listens, or another launcher could remove it as stale.
    draft.rename(path)
    stack.callback(path.unlink, missing_ok=True)
    for other in folder.glob("*.sock"):
        if not os.path.exists(f"/proc/{_pid_of(other)}"):
            _ask(other)
    return listener


def _answer(listener: socket.socket, describe: Callable[[], dict[str, Any]]) -> None:
    with contextlib.suppress(OSError), listener.accept()[0] as caller:
        caller.settimeout(_ANSWER_SECONDS)
        if _is_own(caller):
            job = {"pid": os.getpid(), "problem": None, **describe()}
            caller.sendall(json.dumps({"version": STATUS_VERSION, "job": job}).encode())


def _ask(path: Path) -> dict[str, Any] | None:
    """Return one job's status. If its launcher was killed, remove the stale socket."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_SECONDS)
        try:
            connection.connect(str(path))
            if _is_own(connection) and (answer := b"".join(iter(lambda: connection.recv(1 << 16), b""))):
                return _read_answer(path, answer)
        except (TimeoutError, BlockingIOError):
            return _unknown_job(path, "does not answer: it may be suspended")
        except ConnectionRefusedError:
            path.unlink(missing_ok=True)
        except (FileNotFoundError, ConnectionResetError):  # The job has just ended.
            pass
    return None


def _read_answer(path: Path, data: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if (answer := json.loads(data))["version"] == STATUS_VERSION:
            return dict(answer["job"])
    return _unknown_job(path, "runs another release of Roundel: ask with its own horovodrun")


def _unknown_job(path: Path, problem: str) -> dict[str, Any]:
    pid = _pid_of(path)
    return {"pid": int(pid) if pid.isdecimal() else None, "problem": problem, "ranks": []}


def _pid_of(path: Path) -> str:
    return path.name.partition("-")[0]


def _is_own(connection: socket.socket) -> bool:
    if not hasattr(socket, "SO_PEERCRED"):  # Only the folder's permissions protect the socket then.
        return True
    uid: int = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1]
    return uid == os.geteuid()
