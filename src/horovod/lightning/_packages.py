"""Lightning comes under two names, with separate classes. One strategy serves both.

The strategy starts as a virtual subclass of each package's ParallelStrategy, which is all that a Trainer checks. When
the Trainer hands it an accelerator, that shows whose it is, and it becomes a real subclass of that package's.
"""

from __future__ import annotations

import functools
import importlib.util
import types
from typing import Any

from horovod._errors import ArgumentError
from horovod._extras import require

_INSTALLED = [name for name in ("lightning", "pytorch_lightning") if importlib.util.find_spec(name)] or ["lightning"]
PACKAGES = {name: require("lightning.pytorch" if name == "lightning" else name, "lightning") for name in _INSTALLED}


def register(strategy: type, environment: type) -> None:
    for package in PACKAGES.values():
        package.strategies.ParallelStrategy.register(strategy)
        package.plugins.ClusterEnvironment.register(environment)
        package.strategies.StrategyRegistry.register("horovod", strategy, "Data parallelism on Roundel", override=True)


def package_of(accelerator: Any) -> str:
    for name, package in PACKAGES.items():
        if isinstance(accelerator, package.accelerators.Accelerator):
            return name
    raise ArgumentError(f"accelerator needs a Lightning Accelerator, not {accelerator!r}; give a name to the Trainer.")


@functools.cache
def class_for(strategy: type, package: str) -> type:
    members = {"__module__": strategy.__module__, "_origin": (strategy, package)}
    bases = (strategy, PACKAGES[package].strategies.ParallelStrategy)
    return types.new_class(strategy.__name__, bases, exec_body=lambda namespace: namespace.update(members))


def blank(strategy: type, package: str) -> Any:
    """Create an empty strategy for pickle, which cannot find a class that was made at run time by its name."""
    return object.__new__(class_for(strategy, package))
