"""Running a job on a Ray cluster."""

from horovod._extras import require as _require

_require("ray", "ray")

from horovod.ray._actor import BaseHorovodWorker  # noqa: E402
from horovod.ray.elastic import ElasticRayExecutor, RayHostDiscovery  # noqa: E402
from horovod.ray.runner import RayExecutor  # noqa: E402

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor", "RayHostDiscovery"]
