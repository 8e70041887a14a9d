"""horovodrun --status: each launcher answers on a unix socket, in a folder that only its owner can enter."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_ANSWER_SECONDS = 5.0
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_ATTEMPTS = 5


def describe_jobs() -> list[str]:
    """Ask each of this user's jobs on this host. Raises OSError if their folder cannot be trusted."""
    folder = _folder()
    try:
        _check(folder)
    except FileNotFoundError:
        return []
    answers = [answer for path in sorted(folder.glob("*.sock")) if (answer := _ask(path))]
    _remove_if_empty(folder)
    return answers


@contextlib.contextmanager
def serving(title: str, describe: Callable[[], str], warn: Callable[[str], None]) -> Iterator[None]:
    """Answer for a job. Where that cannot be done, the job goes on without."""
    with contextlib.ExitStack() as stack:
        try:
            listener = _listen(stack)
        except OSError as error:
            warn(f"--status will not show this job: {error}")
        else:
            bell, ear = map(stack.enter_context, socket.socketpair())
            arguments = (listener, ear, lambda: f"{title}\npid {os.getpid()}\n{describe()}")
            thread = threading.Thread(target=_serve, args=arguments, name="roundel-status", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(bell.send, b"!")
        yield


def _folder() -> Path:
    # Not TMPDIR, which a scheduler sets differently for each job.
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
        except FileNotFoundError:  # a job that has just ended took the empty folder away
            if not attempt:
                raise
            time.sleep(0.001)
    listener.listen()
    draft.rename(path)  # only now, or it could be taken for a stale one
    stack.callback(path.unlink, missing_ok=True)
    for other in folder.glob("*.sock"):
        if not os.path.exists(f"/proc/{_pid_of(other)}"):
            _ask(other)
    return listener


def _serve(listener: socket.socket, ear: socket.socket, describe: Callable[[], str]) -> None:
    poller = select.poll()
    for each in (listener, ear):
        poller.register(each, select.POLLIN)
    while ear.fileno() not in dict(poller.poll()):
        with contextlib.suppress(OSError), listener.accept()[0] as caller:
            caller.settimeout(_ANSWER_SECONDS)
            if _is_own(caller):
                caller.sendall(os.fsencode(describe()))


def _ask(path: Path) -> str:
    """Removes the socket of a launcher that was killed."""
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(_ANSWER_SECONDS)
        try:
            line.connect(str(path))
            return os.fsdecode(b"".join(iter(lambda: line.recv(1 << 16), b""))) if _is_own(line) else ""
        except (TimeoutError, BlockingIOError):
            return f"pid {_pid_of(path)} does not answer: it may be suspended"
        except ConnectionRefusedError:
            path.unlink(missing_ok=True)
        except (FileNotFoundError, ConnectionResetError):  # it has just ended
            pass
    return ""


def _pid_of(path: Path) -> str:
    return path.name.partition("-")[0]


def _is_own(line: socket.socket) -> bool:
    if not hasattr(socket, "SO_PEERCRED"):  # the folder's mode is then the only guard
        return True
    uid: int = _CREDENTIALS.unpack(line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1]
    return uid == os.geteuid()
