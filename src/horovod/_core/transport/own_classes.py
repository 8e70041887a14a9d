"""Unpickling an object of a script's own class as an object of that class in this process.

cloudpickle sends the definition of a class that another process might not be able to import, such as one in the main
script. That gives a second class of the same name, and an enum member or a dataclass of it equals none of the script's.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any


class OwnClassesUnpickler(pickle.Unpickler):
    """It uses a pickled definition only if this process has no such class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._found: list[type] = []

    def find_class(self, module: str, name: str) -> Any:
        """These three names are part of cloudpickle's format, since its pickles call them."""
        function = super().find_class(module, name)
        if module.partition(".")[0] != "cloudpickle":
            return function
        # The wrappers do not refer to the unpickler, whose memo would otherwise keep all it has loaded in a cycle.
        wrappers: dict[str, Callable[..., type]] = {
            "_make_skeleton_class": _class,
            "_make_skeleton_enum": _enum,
            "_class_setstate": _fill,
        }
        return functools.partial(wrappers[name], self._found, function) if name in wrappers else function


def _class(found: list[type], make: Callable[..., type], *args: Any) -> type:
    _, name, bases, attributes, *_ = args
    return _own_class(found, attributes.get("__module__"), name, bases) or make(*args)


def _enum(found: list[type], make: Callable[..., type], *args: Any) -> type:
    bases, name, _, _, module, *_ = args
    return _own_class(found, module, name, bases) or make(*args)


def _fill(found: list[type], fill: Callable[..., type], kind: type, state: Any) -> type:
    return kind if kind in found else fill(kind, state)


def _own_class(found: list[type], module: str | None, name: str, bases: tuple[Any, ...]) -> type | None:
    """Of the classes that a function defines, only enums and dataclasses are looked for, and the newest is taken."""

    def fits(kind: Any) -> bool:
        return isinstance(kind, type) and (kind.__module__, kind.__name__, kind.__bases__) == (module, name, bases)

    kind = getattr(sys.modules.get(module or ""), name, None)
    if not fits(kind):
        kind = next(filter(fits, _compared_by_class(bases)), None)
    if kind is not None:
        found.append(kind)
    return kind


def _compared_by_class(bases: tuple[Any, ...]) -> Iterator[type]:
    siblings: list[type] = type.__subclasses__(bases[0]) if bases and isinstance(bases[0], type) else []
    return (kind for kind in reversed(siblings) if issubclass(kind, enum.Enum) or dataclasses.is_dataclass(kind))
