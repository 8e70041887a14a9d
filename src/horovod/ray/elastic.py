"""Elastic jobs on whichever nodes a Ray cluster has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import ray

from horovod._control import new_secret
from horovod._control.coordinator import Coordinator
from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod.ray import _log_receiver
from horovod.ray._nodes import Nodes
from horovod.ray._resources import Resources, check_connection
from horovod.ray._settings import Settings
from horovod.runner._integration import FunctionJob, as_interfaces, run_elastic

__all__ = ["ElasticRayExecutor", "RayHostDiscovery"]

_NAME = "ElasticRayExecutor.run"


class RayHostDiscovery:
    """Lists every living node of the cluster, with as many slots as its resources allow."""

    def __init__(self, use_gpu: bool = False, cpus_per_slot: float = 1, gpus_per_slot: float | None = 1) -> None:
        self._resources = Resources.checked(cpus_per_slot, use_gpu, gpus_per_slot if use_gpu else None, "slot")

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        return {
            node["NodeManagerAddress"]: slots
            for node in ray.nodes()
            if node["Alive"] and (slots := self._resources.slots_in(node["Resources"]))
        }


class ElasticRayExecutor:
    """Runs a function that uses `hvd.elastic.run`, on as many workers as the cluster has room for at each moment."""

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: str | Collection[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        *,
        cooldown_range: Sequence[float] | None = None,
        discovery: Any = None,
        verbose: int | None = None,
    ) -> Settings:
        """The options are horovodrun's. `timeout_s` is for Ray to start the job's actor on a node."""
        return Settings(
            timeout_s,
            nics=nics,
            min_num_proc=min_num_proc if min_np is None else min_np,
            max_num_proc=max_num_proc if max_np is None else max_np,
            reset_limit=reset_limit,
            elastic_timeout=elastic_timeout,
            cooldown_range=cooldown_range,
            discovery=discovery,
        )

    def __init__(
        self,
        settings: Settings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, Any] | None = None,
        override_discovery: bool = True,
    ) -> None:
        if not isinstance(settings, Settings):
            raise ArgumentError(f"settings must come from ElasticRayExecutor.create_settings(), and is {settings!r}")
        least, most = whole_count(settings.min_num_proc, "min_num_proc"), settings.max_num_proc
        if most is not None and whole_count(most, "max_num_proc") < least:
            raise ArgumentError(f"the most workers, {most}, is below the fewest, {least}")
        self.settings, self.env_vars = settings, env_vars
        self._resources = Resources.checked(cpus_per_slot, use_gpu, gpus_per_slot, "slot")
        if override_discovery:
            settings.discovery = RayHostDiscovery(use_gpu, cpus_per_slot, gpus_per_slot)
        elif not hasattr(settings.discovery, "find_available_hosts_and_slots"):
            raise ArgumentError("with override_discovery=False, set settings.discovery, as to a RayHostDiscovery")

    def start(self) -> None:
        """Check that Ray is there. The workers start in run()."""
        check_connection()

    def run(self, worker_fn: Callable[[], Any], callbacks: _log_receiver.Callbacks = None) -> list[Any]:
        """Return the last generation's results in rank order, or raise as horovod.run does."""
        check_connection()
        settings, log_receiver = self.settings, _log_receiver.LogReceiver()
        call = FunctionJob(
            _NAME,
            worker_fn,
            env={**(self.env_vars or {}), **_log_receiver.VARIABLES},
            num_proc=settings.min_num_proc,
            min_num_proc=settings.min_num_proc,
            max_num_proc=settings.max_num_proc,
            reset_limit=settings.reset_limit,
            elastic_timeout=settings.elastic_timeout,
            cooldown_range=settings.cooldown_range,
            nics=as_interfaces(settings.nics),
        )
        secret = new_secret()
        nodes = Nodes(settings.discovery, self._resources, settings.max_num_proc, settings.timeout_s, secret)
        with log_receiver.delivering_to(callbacks), contextlib.closing(Coordinator(secret)) as coordinator:
            coordinator.register_handler("log", log_receiver.admit)
            return run_elastic(call, coordinator, nodes.find, nodes)


def __getattr__(name: str) -> Any:
    if name == "TestDiscovery":
        raise ImportError(
            "TestDiscovery is not supported by Roundel. Write a class with find_available_hosts_and_slots()."
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
