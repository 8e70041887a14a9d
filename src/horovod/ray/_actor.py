"""A rank of a fixed job, as a Ray actor."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ray

from horovod.runner._failures import describe_failure
from horovod.runner._hired import as_variables
from horovod.runner._resources import free_port


class Whereabouts(NamedTuple):
    node: str
    name: str
    address: str
    free_port: int
    gpus: list[Any]


class BaseHorovodWorker:
    """Keeps its process, and its `executable`, from one call to the next."""

    executable: Any = None

    def whereabouts(self) -> Whereabouts:
        node, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return Whereabouts(node, socket.gethostname(), address, free_port(), ray.get_gpu_ids())

    def update_env_vars(self, env_vars: Mapping[str, Any], defaults: Mapping[str, str] | None = None) -> None:
        os.environ.update({**(defaults or {}), **os.environ, **as_variables(env_vars)})

    def execute(self, func: Callable[[Any], Any]) -> Any:
        try:
            return func(self.executable)
        except Exception as error:
            vars(error).setdefault("__notes__", []).append(f"on rank {os.environ['HOROVOD_RANK']}")
            raise

    def attempt(self, func: Callable[[Any], Any], keep: bool = False) -> Any:
        """Return a Failure in place of raising. With `keep`, the result stays here as the executable."""
        try:
            if not keep:
                return func(self.executable)
            self.executable = func(None)
        except (Exception, SystemExit) as error:
            return describe_failure(error)
        return None
