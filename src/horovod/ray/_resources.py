"""The CPUs and GPUs that a job asks Ray for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from horovod._errors import ArgumentError


class Resources(NamedTuple):
    """The CPUs and GPUs of one worker, or of several after times()."""

    cpus: float
    gpus: float

    @classmethod
    def checked(cls, cpus: float, use_gpu: bool, gpus: float | None, per: str) -> Resources:
        if not isinstance(cpus, int | float) or cpus <= 0:
            raise ArgumentError(f"cpus_per_{per} needs a number above 0, not {cpus!r}")
        if gpus and not use_gpu:
            raise ArgumentError(f"gpus_per_{per} is {gpus!r}, and use_gpu is false; pass use_gpu=True")
        if use_gpu and gpus is not None and (not isinstance(gpus, int | float) or gpus <= 0):
            raise ArgumentError(f"with use_gpu, gpus_per_{per} needs a number above 0, not {gpus!r}")
        return cls(cpus, (gpus or 1) if use_gpu else 0)

    def times(self, count: int) -> Resources:
        return Resources(self.cpus * count, self.gpus * count)

    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, **({"GPU": self.gpus} if self.gpus else {})}

    def slots_in(self, available: Mapping[str, float]) -> int:
        return min(int(available.get(kind, 0) / amount + 1e-9) for kind, amount in self.bundle().items())

    def start_actor(self, kind: type, group: Any, bundle: int, *args: Any, **options: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        options |= {"num_cpus": self.cpus, "num_gpus": self.gpus, "scheduling_strategy": strategy}
        return ray.remote(kind).options(**options).remote(*args)


def check_connection() -> None:
    if not ray.is_initialized():
        raise ArgumentError("Ray is not running in this process; call ray.init() first")
    if ray.util.client.ray.is_connected():
        raise ArgumentError(
            "workers cannot reach a driver behind Ray Client (ray://); "
            "run this with `ray job submit`, or inside a Ray task"
        )


def describe_shortage(wanted: str, seconds: float) -> str:
    total, free = ray.cluster_resources(), ray.available_resources()
    has = " and ".join(f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s free" for kind in ("CPU", "GPU"))
    nodes = sum(node["Alive"] for node in ray.nodes())
    return f"Ray found no room for {wanted} in {seconds:g} s: it has {has}, on {nodes} node{'s' * (nodes != 1)}"
