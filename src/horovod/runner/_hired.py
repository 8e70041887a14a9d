"""What Ray and Spark share: workers that start beneath a process of a cluster engine's."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from horovod.runner._function_job import worker_command
from horovod.runner._job import Job


def job_here(python: str | None = None, gpus: Iterable[Any] = ()) -> Job:
    """How this process would have workers start: with its own Python, directory and modules."""
    variables = visible_gpus(gpus)
    if python in (None, sys.executable):  # the engine adds the user's modules to sys.path alone
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    return Job(worker_command(python or sys.executable), 1, os.getcwd(), variables)


def visible_gpus(gpus: Iterable[Any]) -> dict[str, str]:
    """A host's workers see all its share, so that the local rank picks a GPU and NCCL can reach the others."""
    listed = ",".join(dict.fromkeys(map(str, gpus)))
    return {"CUDA_VISIBLE_DEVICES": listed} if listed else {}


def as_variables(given: Mapping[str, Any] | None) -> dict[str, str]:
    return {name: str(value) for name, value in (given or {}).items()}


def as_interfaces(nics: str | Collection[str] | None) -> list[str]:
    return [nics] if isinstance(nics, str) else sorted(nics or ())
