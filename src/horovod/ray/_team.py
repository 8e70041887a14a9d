"""The actors of a fixed job, their placement group and their coordinator."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from horovod._control import Credentials, new_job_id, new_secret, place
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import every_address
from horovod.ray import _inbox
from horovod.ray._actor import BaseHorovodWorker, Whereabouts
from horovod.ray._placement import Needs, describe_shortage
from horovod.ray._settings import Settings
from horovod.runner import _network
from horovod.runner._environment import worker_defaults, worker_identity
from horovod.runner._failures import Failure, rebuild_error
from horovod.runner._hired import as_interfaces, visible_gpus
from horovod.runner._resources import sweep_shared_memory

_GRACE_SECONDS = 3.0  # for the other ranks to end a call in which one has failed
_EXIT_SECONDS = 5.0


class Shape(NamedTuple):
    bundles: int
    workers_per_bundle: int
    strategy: str
    may_share_group: bool


class Team:
    def __init__(self, settings: Settings, shape: Shape, needs: Needs, variables: Mapping[str, Any]) -> None:
        self.actors: list[Any] = []
        self.inbox = _inbox.Inbox()
        self._places: list[Whereabouts] = []
        self._job_id = new_job_id()
        self._unfinished: set[Any] = set()
        self._has_lost_an_actor = False
        self._watchers: dict[threading.Thread, list[Any]] = {}  # with the calls that each watches
        self._closing = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        try:
            self._hire(settings, shape, needs)
            self._introduce(",".join(as_interfaces(settings.nics)), needs, variables)
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[[Any], Any], count: int | None = None, keep: bool = False) -> list[Any]:
        """Call on the first `count` ranks. A failure that strands another rank, or an interrupt, closes the team."""
        calls = [actor.attempt.remote(function, keep) for actor in self.actors[:count]]
        try:
            results, failures = self._collect(calls)
            error = self._first_cause(failures) if failures else None
        except BaseException:
            self.close()
            raise
        if error is None:
            return [results[rank] for rank in range(len(calls))]
        if self._has_lost_an_actor or len(results) + len(failures) < len(calls):
            self.close()
        raise error

    def call_remote(self, function: Callable[[Any], Any]) -> list[Any]:
        """Call on all ranks, and return at once. A failure closes the team as in call()."""
        calls = [actor.execute.remote(function) for actor in self.actors]
        self._unfinished.update(calls)
        watcher = threading.Thread(target=self._watch, args=(list(calls),), name="roundel-watch", daemon=True)
        self._watchers[watcher] = list(calls)
        watcher.start()
        return calls

    def is_open(self) -> bool:
        """The caller may know of a remote call's failure before its watcher does, so wait for the outcome of one."""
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
            is_calm = bool(self._places) and not self._unfinished and not self._has_lost_an_actor
            if is_calm:  # so that exit handlers run
                exits = [actor.__ray_terminate__.remote() for actor in actors]
                ray.wait(exits, num_returns=len(exits), timeout=_EXIT_SECONDS)
            for actor in actors:
                ray.kill(actor)
            if self._places and not is_calm:
                self._sweep()

    def _hire(self, settings: Settings, shape: Shape, needs: Needs) -> None:
        size = shape.bundles * shape.workers_per_bundle
        bundle = needs.times(shape.workers_per_bundle).bundle()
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
        self.actors = [needs.start_actor(BaseHorovodWorker, group, index) for index in indices]
        try:
            places = ray.get([actor.whereabouts.remote() for actor in self.actors], timeout=settings.timeout_s)
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"Ray did not start {size} workers of {needs.bundle()}{where} in {settings.timeout_s:g} s; "
                "make room for them, or raise timeout_s"
            ) from None
        nodes = list(dict.fromkeys(each.node for each in places))
        order = sorted(range(size), key=lambda index: nodes.index(places[index].node))
        self.actors, self._places = [self.actors[at] for at in order], [places[at] for at in order]

    def _introduce(self, interfaces: str, needs: Needs, variables: Mapping[str, Any]) -> None:
        places, address = self._places, ray.util.get_node_ip_address()
        is_here = all(each.address == address for each in places)
        coordinator = Coordinator(new_secret(), _network.LOOPBACK if is_here else every_address())
        self._coordinator = self._cleanup.enter_context(contextlib.closing(coordinator))
        coordinator.welcome("log", self.inbox.admit)
        credentials = Credentials(
            _network.LOOPBACK if is_here else address, coordinator.port, coordinator.secret, self._job_id
        )
        defaults = worker_defaults(int(needs.cpus), 1, (places[0].address, places[0].free_port), interfaces)
        shared = {**_inbox.VARIABLES, **({"HOROVOD_GLOO_IFACE": interfaces} if interfaces else {})}
        updates = []
        for actor, own, placement in zip(self.actors, places, place([each.node for each in places]), strict=True):
            gpus = visible_gpus(gpu for each in places if each.node == own.node for gpu in each.gpus)
            has_namesake = any(each.name == own.name and each.node != own.node for each in places)
            identity = worker_identity(
                placement, credentials, f"{own.name}~{own.node[:8]}" if has_namesake else own.name
            )
            updates.append(actor.update_env_vars.remote({**shared, **gpus, **variables, **identity}, defaults))
        ray.get(updates)

    def _watch(self, calls: list[Any]) -> None:
        with contextlib.suppress(Exception):  # Ray may be shut down meanwhile
            results, failures = self._collect(calls)
            if is_stranded := len(results) + len(failures) < len(calls):
                for rank in failures:
                    self._coordinator.worker_exited(rank, "failed in run_remote")
                # Ranks that wait for those now raise an error that names them, which a kill would replace.
                ray.wait(calls, num_returns=len(calls), timeout=_GRACE_SECONDS)
            if is_stranded or self._has_lost_an_actor:
                self.close()

    def _collect(self, calls: list[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
        """Results and failures by rank. After a failure, ranks that do not finish soon are in neither."""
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

    def _first_cause(self, failures: dict[int, Any]) -> RuntimeError:
        rank = min(failures, key=lambda at: isinstance(failures[at], Failure) and failures[at].error.is_consequence)
        who, failure = f"rank {rank} on {self._places[rank].name}", failures[rank]
        return rebuild_error(who, failure) if isinstance(failure, Failure) else RuntimeError(f"{who} failed: {failure}")

    def _sweep(self) -> None:
        """Killed ranks may have been setting up shared memory."""
        sweep = ray.remote(num_cpus=0, max_retries=0)(lambda job_id: sweep_shared_memory(job_id))
        sweeps = [
            sweep.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(self._job_id)
            for node in {each.node for each in self._places}
        ]
        ray.wait(sweeps, num_returns=len(sweeps), timeout=_EXIT_SECONDS)


def _has_any_failed(calls: list[Any]) -> bool:
    try:
        ray.get(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
    except ray.exceptions.RayError:
        return True
    return False
