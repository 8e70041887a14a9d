"""A rank of a fixed job, as a Ray actor."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ray

from horovod.runner._integration import Start, as_variables, describe_failure, free_port, worker_environment


class ActorLocation(NamedTuple):
    node: str
    name: str
    address: str
    free_port: int
    gpus: list[Any]


class BaseHorovodWorker:
    """The actor for one rank. Its process and its `executable` last from one call to the next."""

    executable: Any = None

    def locate(self) -> ActorLocation:
        node, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return ActorLocation(node, socket.gethostname(), address, free_port(), ray.get_gpu_ids())

    def update_env_vars(self, env_vars: Mapping[str, Any]) -> None:
        os.environ.update(as_variables(env_vars))

    def enter_job(self, request: Start) -> None:
        """Take on the environment with which an agent would have started this rank."""
        environment = worker_environment(request)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)

    def execute(self, func: Callable[[Any], Any]) -> Any:
        try:
            return func(self.executable)
        except Exception as error:
            vars(error).setdefault("__notes__", []).append(f"on rank {os.environ['HOROVOD_RANK']}")
            raise

    def attempt(self, func: Callable[[Any], Any], keep: bool = False) -> Any:
        """Call `func`, and return a Failure if it raises. With `keep`, store the result as the executable."""
        try:
            if not keep:
                return func(self.executable)
            self.executable = func(None)
        except (Exception, SystemExit) as error:
            return describe_failure(error)
        return None
