"""How an Estimator starts its ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from horovod._counts import whole_count
from horovod.spark import _api

__all__ = ["Backend", "SparkBackend"]


class Backend:
    """Subclass this to train somewhere other than in the Spark application that holds the data."""

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[Any]:
        """Call `fn` on every rank, with `env` added to its variables. Return the results in rank order."""
        raise NotImplementedError

    def num_processes(self) -> int:
        raise NotImplementedError


class SparkBackend(Backend):
    """Trains with horovod.spark.run, which gets `env` and the other keyword arguments."""

    def __init__(self, num_proc: int | None = None, env: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        self._num_proc = None if num_proc is None else whole_count(num_proc, "num_proc")
        self._env, self._options = dict(env or {}), kwargs

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[Any]:
        variables = {**self._env, **(env or {})}
        variables.pop("CUDA_VISIBLE_DEVICES", None)  # A driver hides its GPUs with it, and Spark assigns the ranks'.
        return _api.run(fn, args, kwargs, self.num_processes(), env=variables, **self._options)

    def num_processes(self) -> int:
        return self._num_proc or int(_api.active_context("SparkBackend").defaultParallelism)
