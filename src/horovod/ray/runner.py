"""RayExecutor, which runs fixed and elastic jobs on Ray."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod.ray._actor_group import ActorGroup, GroupShape
from horovod.ray._log_receiver import Callbacks
from horovod.ray._resources import Resources, check_connection
from horovod.ray._settings import Settings
from horovod.ray.elastic import ElasticRayExecutor

__all__ = ["RayExecutor"]


class RayExecutor:
    """Runs functions on the ranks of a job that Ray places.

    Give one of `num_workers`, `num_hosts` (with `num_workers_per_host`) and `min_workers`. With the first two, each
    rank is an actor that lasts until shutdown(). With `min_workers`, each call is an elastic job of its own.

    When a rank raises, the call raises a RuntimeError with the rank and its traceback. Where possible, it is also an
    instance of the worker's error type. If other ranks are left waiting, the executor shuts down, and start() can be
    called again.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Collection[str] | None = None,
    ) -> Settings:
        """The timeouts are for Ray to start the workers, and to find room for them. ssh is never used."""
        return Settings(timeout_s, placement_group_timeout_s, nics)

    def __init__(
        self,
        settings: Settings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        if not isinstance(settings, Settings):
            raise ArgumentError(f"settings must come from RayExecutor.create_settings(), and is {settings!r}")
        if sum(count is not None for count in (num_workers, num_hosts, min_workers)) != 1:
            raise ArgumentError("give exactly one of num_workers, num_hosts and min_workers")
        if max_workers is not None and min_workers is None:
            raise ArgumentError("max_workers is for an elastic job, and needs min_workers")
        self.settings = settings
        self._resources = Resources.checked(cpus_per_worker, use_gpu, gpus_per_worker, "worker")
        self._actors: ActorGroup | None = None
        self._elastic: ElasticRayExecutor | None = None
        self._make_executable: Callable[[], Any] | None = None  # None until start()
        if num_workers is not None:
            self._shape = GroupShape(whole_count(num_workers, "num_workers"), 1, "PACK", use_current_placement_group)
        elif num_hosts is not None:
            per_host = whole_count(num_workers_per_host, "num_workers_per_host")
            self._shape = GroupShape(whole_count(num_hosts, "num_hosts"), per_host, "STRICT_SPREAD", False)
        else:
            elastic_settings = dataclasses.replace(
                settings,
                min_num_proc=whole_count(min_workers, "min_workers"),
                max_num_proc=max_workers,
                reset_limit=reset_limit,
                cooldown_range=cooldown_range,
                elastic_timeout=elastic_timeout,
            )
            self._elastic = ElasticRayExecutor(
                elastic_settings, use_gpu, cpus_per_worker, gpus_per_worker, override_discovery=override_discovery
            )

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, Any] | None = None,
    ) -> None:
        """Start the workers, each with an instance of `executable_cls`. Raises TimeoutError if Ray has no room."""

        def make() -> Any:
            return executable_cls and executable_cls(*executable_args or (), **executable_kwargs or {})

        check_connection()
        if self._actors and self._actors.is_open():
            raise ArgumentError("this executor has started already; call shutdown() first")
        if self._elastic:
            self._elastic.env_vars = dict(extra_env_vars or {})
        else:
            self._actors = ActorGroup(self.settings, self._shape, self._resources, extra_env_vars or {})
            try:
                self._actors.call(lambda _: make(), keep=True)
            except BaseException:
                self.shutdown()
                raise
        self._make_executable = make

    def execute(self, fn: Callable[[Any], Any], callbacks: Callbacks = None) -> list[Any]:
        """Call `fn(executable)` on every rank, and return the results in rank order.

        Each of `callbacks` is called here with every value that a rank gives to `ray_logger.log`.
        """
        _check_callable(fn)
        if self._elastic and (make := self._make_executable):
            return self._elastic.run(lambda: fn(make()), callbacks)
        actors = self._running_actors("execute")
        with actors.log_receiver.delivering_to(callbacks):
            return actors.call(fn)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks = None,
    ) -> list[Any]:
        """As execute(), but calls `fn(*args, **kwargs)`."""
        return self.execute(_bind(fn, args, kwargs), callbacks)

    def run_remote(
        self, fn: Callable[..., Any], args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
    ) -> list[Any]:
        """As run(), but returns an ObjectRef for each rank at once."""
        return self._running_actors("run_remote").call_remote(_bind(fn, args, kwargs))

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """Return `fn(executable)` from rank 0 alone."""
        _check_callable(fn)
        return self._running_actors("execute_single").call(fn, count=1)[0]

    def shutdown(self) -> None:
        """End the workers, and give their resources back."""
        actors, self._actors, self._make_executable = self._actors, None, None
        if actors:
            actors.close()

    def _running_actors(self, method: str) -> ActorGroup:
        if self._elastic and self._make_executable:
            raise ArgumentError(
                f"{method} needs workers that outlast a call; use run(), or num_workers for min_workers"
            )
        if not self._actors or not self._actors.is_open():
            raise ArgumentError(f"{method} needs running workers; call start() first, and again after a failed job")
        return self._actors


def _check_callable(fn: Any) -> None:
    if not callable(fn):
        raise ArgumentError(f"RayExecutor needs a function, not {type(fn).__name__}; pass `train`, not `train()`")


def _bind(fn: Callable[..., Any], args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> Callable[[Any], Any]:
    _check_callable(fn)
    return lambda _executable: fn(*args or (), **kwargs or {})
