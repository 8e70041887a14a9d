"""Running the imports with which a script begins, and nothing else of it. See [Note: Spares]."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType
from typing import Any

from horovod._spare.files import FileRecord
from horovod._spare.places import Places

Namespace = dict[str, Any]


class LeadingImports:
    """Goes through statements in the order in which Python would, and stops for good at the first that it cannot run.

    It runs imports of installed modules, and statements that set a variable to a fixed text. The script later runs them
    again, to no effect. One of the user's own modules is never run, but is gone through in the same way.
    """

    def __init__(self, places: Places, files: FileRecord, run: Callable[[CodeType, Namespace], bool]) -> None:
        """`run` runs one statement, or returns False to stop before it."""
        self._places, self._files, self._run = places, files, run
        self._finished: dict[str, Namespace | None] = {}  # None while the module is being gone through
        self.assigned: dict[str, str] = {}  # the values that the script's statements have left in variables

    def is_source_of(self, code: CodeType) -> bool:
        """Return whether the file still has the source from which Python has compiled this code."""
        return bool(self._compile(code.co_filename, 0) == code)

    def go_through(self, path: str, namespace: Namespace) -> bool:
        """Return whether the end of the file was reached."""
        return all(self._take(each, path, namespace) for each in self._compile(path, ast.PyCF_ONLY_AST).body)

    def _compile(self, path: str, flags: int) -> Any:
        with warnings.catch_warnings():  # Python gives these warnings when it compiles the file itself.
            warnings.simplefilter("ignore")
            return compile(self._files.read_source(path), path, "exec", flags, dont_inherit=True)

    def _take(self, statement: ast.stmt, path: str, namespace: Namespace) -> bool:
        match statement:
            case ast.Expr(ast.Constant()) | ast.Pass():
                return True
            case ast.Import(aliases):
                parts = (ast.copy_location(ast.Import([alias]), statement) for alias in aliases)
                return all(self._import(part, part.names[0].name, path, namespace) for part in parts)
            case ast.ImportFrom(module, _, level):
                if level and not namespace.get("__package__"):
                    return False
                name = importlib.util.resolve_name("." * level + (module or ""), namespace.get("__package__"))
                return self._import(statement, name, path, namespace)
        variable = _variable_set_by(statement)
        if variable is None or namespace.get("os") is not os or not self._execute(statement, path, namespace):
            return False
        self.assigned[variable] = os.environ[variable]
        return True

    def _execute(self, statement: ast.stmt, path: str, namespace: Namespace) -> bool:
        return self._run(compile(ast.Module([statement], []), path, "exec", dont_inherit=True), namespace)

    def _import(self, statement: ast.Import | ast.ImportFrom, name: str, path: str, namespace: Namespace) -> bool:
        top = name.partition(".")[0]
        spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
        if spec is None:
            return False
        if self._places.has_installed(spec):
            return self._execute(statement, path, namespace)
        if not self._enter(spec):
            return False
        for part in name.split(".")[1:]:
            if (spec := self._enter_child(spec, part)) is None:
                return False
        for alias in statement.names:
            is_bound = isinstance(statement, ast.Import) or alias.name in self._namespace_of(spec.name)
            if not is_bound and self._enter_child(spec, alias.name) is None:
                return False
            namespace[alias.asname or alias.name.partition(".")[0]] = None
        return True

    def _namespace_of(self, name: str) -> Namespace:
        return self._finished.get(name) or getattr(sys.modules.get(name), "__dict__", {})

    def _enter_child(self, package: ModuleSpec, name: str) -> ModuleSpec | None:
        # Under its full name, a package without an __init__.py could be found only if its parent were really imported.
        spec = PathFinder.find_spec(name, list(package.submodule_search_locations or ()))
        if spec is None:
            return None
        child = ModuleSpec(f"{package.name}.{name}", None, origin=spec.origin)
        if spec.submodule_search_locations is not None:
            child.submodule_search_locations = [
                path for folder in package.submodule_search_locations or () if os.path.isdir(path := f"{folder}/{name}")
            ]
        return child if self._enter(child) else None

    def _enter(self, spec: ModuleSpec) -> bool:
        """Go through one of the user's modules, and return whether its end was reached."""
        if spec.name in sys.modules or spec.name in self._finished:
            return spec.name in sys.modules or self._finished[spec.name] is not None
        namespace = {"__name__": spec.name, "__package__": spec.parent, "__file__": spec.origin}
        self._finished[spec.name] = None
        for folder in spec.submodule_search_locations or ():
            self._files.note_file(os.path.join(folder, "__init__.py"))
        if spec.origin and not (spec.origin.endswith(".py") and self.go_through(spec.origin, namespace)):
            return False
        self._finished[spec.name] = namespace
        return True


def _variable_set_by(statement: ast.stmt) -> str | None:
    """Return NAME for `os.environ["NAME"] = "text"` and for `os.environ.setdefault("NAME", "text")`."""
    match statement:
        case ast.Assign([ast.Subscript(mapping, ast.Constant(str(name)))], ast.Constant(str())):
            pass
        case ast.Expr(
            ast.Call(ast.Attribute(mapping, "setdefault"), [ast.Constant(str(name)), ast.Constant(str())], [])
        ):
            pass
        case _:
            return None
    return name if ast.unparse(mapping) == "os.environ" else None
