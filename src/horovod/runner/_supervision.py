"""Choosing the supervisor that a job's options call for."""

from __future__ import annotations

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterator

from horovod._control import new_secret
from horovod._control.coordinator import Coordinator
from horovod.runner._console import Console
from horovod.runner._fixed_job import FixedSupervisor
from horovod.runner._job import Job
from horovod.runner._listed_hosts import ListedHosts
from horovod.runner._supervisor import Supervisor


@contextlib.contextmanager
def supervision(
    job: Job, options: Namespace, console: Console, python: str = sys.executable
) -> Iterator[tuple[Supervisor, Coordinator]]:
    """For a job whose other hosts, if it has any, come by ssh."""
    if job.is_elastic:
        from horovod.runner._elastic.driver import ElasticSupervisor
        from horovod.runner._elastic.terms import Terms

        terms = Terms.from_options(options, python)
        with contextlib.closing(Coordinator(new_secret())) as coordinator:
            yield ElasticSupervisor(job, console, coordinator, terms), coordinator
    else:
        hosts = ListedHosts(options, python)
        with contextlib.closing(Coordinator(new_secret(), hosts.listen_address)) as coordinator:
            yield FixedSupervisor(job, console, coordinator, hosts), coordinator
