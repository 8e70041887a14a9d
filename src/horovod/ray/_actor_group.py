"""The actors of a fixed job, their placement group and their coordinator."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from horovod._control import Credentials, new_job_id, new_secret
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import LOOPBACK, every_address
from horovod._logging import configure as configure_logging
from horovod.ray import _log_receiver
from horovod.ray._actor import ActorLocation, BaseHorovodWorker
from horovod.ray._resources import Resources, describe_shortage
from horovod.ray._settings import Settings
from horovod.runner._integration import (
    AgentReady,
    Failure,
    HostInfo,
    Job,
    ReadyHost,
    as_interfaces,
    as_variables,
    assign_ranks,
    rebuild_error,
    root_cause,
    sweep_shared_memory,
    visible_gpus,
)

_GRACE_SECONDS = 3.0  # After one rank fails, the others have this long to finish the call.
_EXIT_SECONDS = 5.0


class GroupShape(NamedTuple):
    bundles: int
    workers_per_bundle: int
    strategy: str
    may_share_group: bool


class ActorGroup:
    def __init__(
        self, settings: Settings, shape: GroupShape, resources: Resources, variables: Mapping[str, Any]
    ) -> None:
        self.actors: list[Any] = []
        self.log_receiver = _log_receiver.LogReceiver()
        self._locations: list[ActorLocation] = []
        self._job_id = new_job_id()
        self._unfinished: set[Any] = set()
        self._has_lost_an_actor = False
        self._watchers: dict[threading.Thread, list[Any]] = {}  # each watcher thread, and the calls that it watches
        self._closing = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        configure_logging()  # The coordinator logs its stall warnings in this process.
        try:
            self._start_actors(settings, shape, resources)
            self._set_environments(",".join(as_interfaces(settings.nics)), resources, variables)
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[[Any], Any], count: int | None = None, keep: bool = False) -> list[Any]:
        """Call a function on the first `count` ranks.

        The group closes on an interrupt, or on a failure that leaves another rank still running.
        """
        calls = [actor.attempt.remote(function, keep) for actor in self.actors[:count]]
        try:
            results, failures = self._collect(calls)
            error = self._error_to_raise(failures) if failures else None
        except BaseException:
            self.close()
            raise
        if error is None:
            return [results[rank] for rank in range(len(calls))]
        if self._has_lost_an_actor or len(results) + len(failures) < len(calls):
            self.close()
        raise error

    def call_remote(self, function: Callable[[Any], Any]) -> list[Any]:
        """Call a function on all ranks, and return at once. A failure closes the group as it does in call()."""
        calls = [actor.execute.remote(function) for actor in self.actors]
        self._unfinished.update(calls)
        watcher = threading.Thread(target=self._watch, args=(list(calls),), name="roundel-watch", daemon=True)
        self._watchers[watcher] = list(calls)
        watcher.start()
        return calls

    def is_open(self) -> bool:
        """Return whether the actors are alive. If a remote call has failed, first wait for its watcher to react."""
        self._watchers = {watcher: calls for watcher, calls in self._watchers.items() if watcher.is_alive()}
        for watcher, calls in self._watchers.items():
            if _has_any_failed(calls):
                watcher.join()
        return bool(self.actors)

    def close(self) -> None:
        with self._closing, self._cleanup:
            actors, self.actors = self.actors, []
            if not actors or not ray.is_initialized():
                return
            is_idle = bool(self._locations) and not self._unfinished and not self._has_lost_an_actor
            if is_idle:  # Let the actors exit normally, so that their exit handlers run.
                exits = [actor.__ray_terminate__.remote() for actor in actors]
                ray.wait(exits, num_returns=len(exits), timeout=_EXIT_SECONDS)
            for actor in actors:
                ray.kill(actor)
            if self._locations and not is_idle:
                self._sweep()

    def _start_actors(self, settings: Settings, shape: GroupShape, resources: Resources) -> None:
        size = shape.bundles * shape.workers_per_bundle
        bundle = resources.times(shape.workers_per_bundle).bundle()
        if group := shape.may_share_group and ray.util.get_current_placement_group():
            indices, where = [-1] * size, " in the current placement group"
        else:
            group = ray.util.placement_group([bundle] * shape.bundles, shape.strategy)
            self._cleanup.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
            indices, where = [index // shape.workers_per_bundle for index in range(size)], ""
            if not group.wait(settings.placement_group_timeout_s):
                wanted = f"{shape.bundles} {'hosts' if shape.strategy == 'STRICT_SPREAD' else 'workers'} of {bundle}"
                raise TimeoutError(
                    f"{describe_shortage(wanted, settings.placement_group_timeout_s)}; "
                    "ask for less, add nodes, or raise placement_group_timeout_s"
                )
        self.actors = [resources.start_actor(BaseHorovodWorker, group, index) for index in indices]
        try:
            locations = ray.get([actor.locate.remote() for actor in self.actors], timeout=settings.timeout_s)
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"Ray did not start {size} workers of {resources.bundle()}{where} in {settings.timeout_s:g} s; "
                "make room for them, or raise timeout_s"
            ) from None
        nodes = list(dict.fromkeys(location.node for location in locations))
        order = sorted(range(size), key=lambda index: nodes.index(locations[index].node))
        self.actors, self._locations = [self.actors[at] for at in order], [locations[at] for at in order]

    def _set_environments(self, interfaces: str, resources: Resources, variables: Mapping[str, Any]) -> None:
        locations, address = self._locations, ray.util.get_node_ip_address()
        is_here = all(location.address == address for location in locations)
        coordinator = Coordinator(new_secret(), LOOPBACK if is_here else every_address())
        self._coordinator = self._cleanup.enter_context(contextlib.closing(coordinator))
        coordinator.register_handler("log", self.log_receiver.admit)
        credentials = Credentials(LOOPBACK if is_here else address, coordinator.port, coordinator.secret, self._job_id)
        job = Job([], len(locations), "", {**_log_receiver.VARIABLES, **as_variables(variables)}, interfaces)
        requests = assign_ranks(job, credentials, _hosts_of(locations, resources), interfaces)
        ray.get([self.actors[request.worker].enter_job.remote(request) for _, request in requests])

    def _watch(self, calls: list[Any]) -> None:
        with contextlib.suppress(Exception):  # Ray may be shut down in the meantime.
            results, failures = self._collect(calls)
            if has_unfinished_ranks := len(results) + len(failures) < len(calls):
                for rank in failures:
                    self._coordinator.worker_exited(rank, "failed in run_remote")
                # Ranks that wait for the failed ones now raise an error that names them. Killing them at once would
                # hide it.
                ray.wait(calls, num_returns=len(calls), timeout=_GRACE_SECONDS)
            if has_unfinished_ranks or self._has_lost_an_actor:
                self.close()

    def _collect(self, calls: list[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
        """Return the results and the failures by rank.

        A rank that does not finish soon after a failure is in neither.
        """
        results: dict[int, Any] = {}
        failures: dict[int, Any] = {}
        waiting, deadline = {call: rank for rank, call in enumerate(calls)}, None
        self._unfinished.update(calls)
        while waiting:
            done, _ = ray.wait(list(waiting), timeout=deadline and max(0, deadline - time.monotonic()))
            if not done:
                break
            rank = waiting.pop(done[0])
            self._unfinished.discard(done[0])
            try:
                outcome = ray.get(done[0])
                (failures if isinstance(outcome, Failure) else results)[rank] = outcome
            except ray.exceptions.RayError as error:
                failures[rank] = error
                self._has_lost_an_actor |= isinstance(error, ray.exceptions.RayActorError)
            if failures and deadline is None:
                deadline = time.monotonic() + _GRACE_SECONDS
        return results, failures

    def _error_to_raise(self, failures: dict[int, Any]) -> RuntimeError:
        rank = root_cause(failures)
        who, failure = f"rank {rank} on {self._locations[rank].name}", failures[rank]
        return rebuild_error(who, failure) if isinstance(failure, Failure) else RuntimeError(f"{who} failed: {failure}")

    def _sweep(self) -> None:
        """Remove the shared memory files that killed ranks may have left on each node."""
        sweep = ray.remote(num_cpus=0, max_retries=0)(lambda job_id: sweep_shared_memory(job_id))
        sweeps = [
            sweep.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(self._job_id)
            for node in {location.node for location in self._locations}
        ]
        ray.wait(sweeps, num_returns=len(sweeps), timeout=_EXIT_SECONDS)


def _hosts_of(locations: list[ActorLocation], resources: Resources) -> list[ReadyHost]:
    """Describe the actors' nodes as the hosts of a job, with one slot for each actor."""
    hosts = []
    for order, node in enumerate(dict.fromkeys(location.node for location in locations)):
        here = [location for location in locations if location.node == node]
        name = here[0].name
        # Workers tell hosts apart by name.
        if any(location.name == name and location.node != node for location in locations):
            name = f"{name}~{node[:8]}"
        info = HostInfo(name, order, len(here), False, visible_gpus(gpu for actor in here for gpu in actor.gpus))
        facts = AgentReady(node, int(resources.cpus) * len(here), here[0].free_port, "")
        hosts.append(ReadyHost(info, facts, here[0].address))
    return hosts


def _has_any_failed(calls: list[Any]) -> bool:
    try:
        ray.get(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
    except ray.exceptions.RayError:
        return True
    return False
