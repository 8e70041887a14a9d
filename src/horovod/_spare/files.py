"""What a spare's imports have read from the disk, and whether it is still the same. See [Note: Spares]."""

from __future__ import annotations

import os
import sys
from collections.abc import Set
from importlib.machinery import all_suffixes

_INSTALLATION_SUFFIXES = (".dist-info", ".egg-info", ".egg-link", ".pth")


class FileRecord:
    """It is also a finder that finds nothing, so that it learns each name that is looked for, even in vain."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self._sources: dict[str, bytes] = {}
        self._listings: dict[str, set[str]] = {}
        self._names: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if path is None:
            self._names.add(name)

    def note_file(self, path: str) -> None:
        """Call this before the file is read. It need not exist."""
        if path not in self._stamps:
            self._stamps[path] = _stamp(path)

    def read_source(self, path: str) -> bytes:
        """Return one of the user's files. It is later compared in full, since a quick edit may not change its time."""
        self.note_file(path)
        return self._sources.setdefault(path, _read(path))

    def note_search_path(self) -> None:
        for folder in sys.path:
            if folder not in self._listings:
                self._listings[folder] = _listing(folder)

    def first_change(self) -> str | None:
        """Return a file that has changed, or one that has appeared where it would change an import."""
        for path, stamp in list(self._stamps.items()):
            if _stamp(path) != stamp or (path in self._sources and _read(path) != self._sources[path]):
                return path
        for folder, listing in self._listings.items():
            for entry in sorted(listing ^ _listing(folder)):
                if entry.endswith(_INSTALLATION_SUFFIXES) or _provides(entry, self._names):
                    return os.path.join(folder, entry)
        return None


def _provides(entry: str, names: Set[str]) -> bool:
    name, dot, suffix = entry.partition(".")
    return name in names and (not dot or dot + suffix in all_suffixes())


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _listing(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder or os.curdir))
    except OSError:
        return set()
