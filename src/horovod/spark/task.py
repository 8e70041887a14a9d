"""What a rank can learn about the Spark task in which it runs."""

from __future__ import annotations

import os

__all__ = ["get_available_devices"]

OWN_GPUS = "ROUNDEL_TASK_GPUS"


def get_available_devices() -> list[str]:
    """Return the GPUs that Spark gave to this rank's task, by their numbers among those that the rank sees."""
    own, visible = (os.environ.get(name, "").split(",") for name in (OWN_GPUS, "CUDA_VISIBLE_DEVICES"))
    return [str(visible.index(gpu)) for gpu in own if gpu and gpu in visible]
