"""What import-linter cannot check: a package is used through its __init__, and modules form no cycle."""

import ast
import graphlib
from pathlib import Path

import horovod

ROOT = Path(horovod.__file__).parent


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in ROOT.rglob("*.py")}
PRIVATE_PACKAGES = [
    name
    for name, path in MODULES.items()
    if path.name == "__init__.py"
    and "._" in name
    and name not in ("horovod._keras", "horovod._keras.backends", "horovod._patches")
]


def imports_of(name):
    """The modules of this project that a module imports when it is loaded."""
    for node in ast.parse(MODULES[name].read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("horovod"):
            for alias in node.names:
                yield node.module, whole if (whole := f"{node.module}.{alias.name}") in MODULES else node.module


def is_inside(module, package):
    return f"{module}.".startswith(f"{package}.")


def test_a_private_package_is_used_through_its_init():
    reaching = [
        (user, source)
        for user in MODULES
        for source, _ in imports_of(user)
        if source not in PRIVATE_PACKAGES and source != "horovod._core.exports"
        if (package := source.rpartition(".")[0]) in PRIVATE_PACKAGES and not is_inside(user, package)
    ]
    assert reaching == []


def test_modules_form_no_cycle():
    graph = {user: {target for _, target in imports_of(user)} for user in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_one_file_writes_the_state_of_a_gradient():
    fields = {"status", "work", "reduced", "versions", "local_scale", "reduced_at"}
    folders = ROOT / "torch" / "_gradients", ROOT / "torch" / "_optimizer"
    writers = {
        path.name
        for folder in folders
        for path in folder.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in fields
        if ast.unparse(node.value) in ("state", "record", "state.record")
    }
    assert writers == {"state.py"}
