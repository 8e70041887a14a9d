"""The launcher, which starts and supervises a job's workers. It imports no framework."""

from horovod.runner._api import run

__all__ = ["run"]
