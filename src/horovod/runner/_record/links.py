"""Opening files in the folder of --output-filename, which other users may be able to write."""

from __future__ import annotations

import errno
import os
import stat


def check_link(path: str | os.PathLike[str]) -> bool:
    """Return whether this is a symbolic link. Another user's raises, since it may lead to any of this user's files."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return False
    if stat.S_ISLNK(status.st_mode) and status.st_uid != os.geteuid():
        raise OSError(errno.EPERM, "it is another user's symbolic link", os.fspath(path))
    return stat.S_ISLNK(status.st_mode)


def open_output(path: str, flags: int) -> int:
    """An `opener` for open(), which follows only this user's own link."""
    return os.open(path, flags if check_link(path) else flags | os.O_NOFOLLOW, 0o666)
