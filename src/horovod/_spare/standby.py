"""A spare's life: it is held before its script, imports, waits, and then lets the script run. See [Note: Spares]."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Set
from importlib.machinery import PathFinder
from types import CodeType, FrameType

from horovod._spare.channel import ACCEPTED, GO, GREETING, NO_LIBRARY, PROBE, READY, STATEMENT, Channel
from horovod._spare.effects import EffectWatch
from horovod._spare.files import FileRecord
from horovod._spare.leading_imports import LeadingImports, Namespace
from horovod._spare.leftovers import Leftovers
from horovod._spare.places import Places
from horovod._spare.variables import VariableWatch


def hold_the_script(order: str, earlier_modules: Set[str]) -> None:
    """Call this while Python starts. `order` has the channel's descriptor, and the most statements to run.

    `earlier_modules` are those that a cold start has loaded too.
    """
    places = Places()
    spare = None if order == PROBE else Spare(order, places, set(sys.modules) - earlier_modules)

    def on_call(frame: FrameType, event: str, _: object) -> None:
        if event != "call" or frame.f_code.co_name != "<module>":
            return
        path, is_main = frame.f_code.co_filename, frame.f_globals.get("__name__") == "__main__"
        if is_main or (frame.f_globals.get("__file__") == path and not places.is_installed(path)):
            if spare is None:
                os.write(1, GREETING)
                os._exit(0)
            sys.setprofile(None)
            if not spare.stand_before(frame, is_main):
                sys.setprofile(on_call)

    # By the time of that call, Python has read every .pth file and set up sys.path, sys.argv and the main module.
    sys.setprofile(on_call)


class Spare:
    def __init__(self, order: str, places: Places, own_modules: Set[str]) -> None:
        descriptor, self._statements_left = map(int, order.split(","))
        self._channel, self._places, self._own_modules = Channel(descriptor), places, own_modules
        self._files, self._leftovers = FileRecord(), Leftovers()
        self._imports = LeadingImports(places, self._files, self._run)
        self._variables = VariableWatch(self._channel.refuse)
        self._effects = EffectWatch(self._channel, places, self._files)
        sys.meta_path.insert(0, self._files)

    def stand_before(self, frame: FrameType, is_main: bool) -> bool:
        """Do the imports of a module that is about to run, and return True once this process is a worker.

        Under `python -m`, a package's __init__.py comes first. If that only imports, this returns False to let it run.
        """
        try:
            self._refuse_if_shadowing()
            if not self._imports.is_source_of(frame.f_code):
                self._channel.refuse(f"{frame.f_code.co_filename} has changed")
            self._files.note_search_path()
            if self._imports.go_through(frame.f_code.co_filename, dict(frame.f_globals)) and not is_main:
                return False
            self._wait()
        except BaseException as error:  # A cold start shows the user this error, if it meets it too.
            self._channel.refuse(f"an import raised {type(error).__name__}: {error}"[:500])
        return True

    def _refuse_if_shadowing(self) -> None:
        """The spare's own needs must not hide a module of the user's that has the same name."""
        for name in self._own_modules:
            spec = None if "." in name or name in sys.builtin_module_names else PathFinder.find_spec(name)
            if spec and spec.origin and not self._places.is_installed(spec.origin):
                self._channel.refuse(f"{spec.origin} has the name of one of Python's modules")

    def _run(self, statement: CodeType, namespace: Namespace) -> bool:
        if not self._statements_left:
            return False
        self._statements_left -= 1
        self._channel.report(STATEMENT)
        self._effects.statement = statement
        exec(statement, namespace)
        self._effects.statement = None
        self._files.note_search_path()
        self._refuse_if_unsettled()
        return True

    def _refuse_if_unsettled(self) -> None:
        if leftover := self._leftovers.describe():
            self._channel.refuse(f"an import {leftover}")
        # The script sets its variables again, and would undo what a library has made of them since.
        for name, value in self._imports.assigned.items():
            if os.environ.get(name) != value:
                self._channel.refuse(f"{name} is set twice among the script's imports")

    def _wait(self) -> None:
        self._refuse_if_unsettled()
        self._effects.stop()
        self._variables.stop()
        sys.meta_path.remove(self._files)
        if not self._effects.has_loaded_a_library:
            self._channel.refuse(NO_LIBRARY)
        self._channel.report(READY)
        self._variables.apply(json.loads(self._channel.read_line()))
        if path := self._files.first_change():
            self._channel.refuse(f"{path} has changed")
        importlib.invalidate_caches()
        self._channel.report(ACCEPTED)
        if self._channel.read_line() != GO:
            os._exit(1)
        os.close(self._channel.descriptor)
