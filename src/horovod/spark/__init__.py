"""Running a function as a job on a Spark cluster."""

from horovod.spark._api import run, run_elastic

__all__ = ["run", "run_elastic"]
