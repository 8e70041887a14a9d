"""Telling installed code from the user's own, which a spare never runs. See [Note: Spares]."""

from __future__ import annotations

import os
import site
import sys
from importlib.machinery import ModuleSpec

from horovod._installation import PACKAGE_PARENT


class Places:
    """An editable installation counts as the user's own code, except for Roundel's."""

    def __init__(self) -> None:
        # While Python reads the .pth files of a virtual environment, site.PREFIXES does not have that environment yet.
        folders = site.getsitepackages([sys.prefix, sys.exec_prefix, *site.PREFIXES])
        libraries = [*folders, site.getusersitepackages(), os.path.join(PACKAGE_PARENT, "horovod")]
        extensions = [folder for folder in sys.path if os.path.basename(folder) == "lib-dynload"]
        self._libraries = _prefixes(libraries)
        self._standard = _prefixes([os.path.dirname(os.__file__), *extensions])

    def is_library(self, path: str) -> bool:
        """Return whether this file is installed, and is not a part of Python."""
        return os.path.abspath(path).startswith(self._libraries)

    def is_installed(self, path: str) -> bool:
        return os.path.abspath(path).startswith(self._libraries + self._standard)

    def has_installed(self, spec: ModuleSpec) -> bool:
        if spec.origin in ("built-in", "frozen"):
            return True
        paths = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
        return bool(paths) and all(map(self.is_installed, paths))


def _prefixes(folders: list[str]) -> tuple[str, ...]:
    return tuple({os.path.join(form(folder), "") for folder in folders for form in (os.path.abspath, os.path.realpath)})
