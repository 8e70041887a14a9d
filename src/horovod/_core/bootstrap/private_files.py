"""Files that only this user can read, through which rank 0 reaches the ranks that share a folder with it."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import secrets
import tempfile
from collections.abc import Sequence
from pathlib import Path


def shared_folders() -> list[str]:
    """The folders that the hosts of a cluster usually have in common."""
    folders = [os.path.expanduser("~"), os.environ.get("SLURM_SUBMIT_DIR", "")]
    with contextlib.suppress(FileNotFoundError):
        folders.append(os.getcwd())
    return [folder for folder in folders if os.path.isabs(folder)]


def temporary_folder_identity() -> str:
    """A text that is the same for all processes whose TMPDIR is one folder of one host."""
    try:
        facts = os.stat(tempfile.gettempdir())
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{facts.st_dev}/{facts.st_ino}"
    except OSError:
        return secrets.token_hex(8)


def _is_private(descriptor: int) -> bool:
    facts = os.fstat(descriptor)
    return facts.st_uid == os.getuid() and not facts.st_mode & 0o077


class PrivateFile:
    """One text, with a copy in each of `folders`. It is enough that a reader sees one of them."""

    def __init__(self, folders: Sequence[str], key: str) -> None:
        name = f".roundel-{os.getuid()}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"
        self.paths = [os.path.join(folder, name) for folder in dict.fromkeys(folders)]

    def write(self, text: str) -> None:
        """Raises OSError if no folder takes the file."""
        failures = []
        for path in self.paths:
            try:
                _write(path, text)
            except OSError as error:
                failures.append(f"{path} ({error.strerror})")
        if len(failures) == len(self.paths):
            raise OSError(f"cannot write {' or '.join(failures)}")

    def read(self) -> str | None:
        for path in self.paths:
            with contextlib.suppress(OSError):
                # This makes NFS forget that the file was missing.
                os.close(os.open(os.path.dirname(path), os.O_RDONLY))
                with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                    if _is_private(file.fileno()):
                        return file.read()
        return None

    def remove(self) -> None:
        for path in self.paths:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _write(path: str, text: str) -> None:
    with tempfile.TemporaryDirectory(prefix=".roundel-", dir=os.path.dirname(path)) as drafts:
        descriptor, draft = tempfile.mkstemp(dir=drafts)
        with open(descriptor, "w") as file:
            if not _is_private(descriptor):  # A mounted bucket or a Windows share may give all files one mode.
                raise PermissionError(errno.EPERM, "its file system lets others read it")
            file.write(text)
        os.replace(draft, path)
