"""Leading an elastic job whose hosts connect by themselves, with `--coordinator` and `--min-np`."""

from __future__ import annotations

import sys

from horovod._control.coordinator import Coordinator
from horovod.runner._driver.elastic.options import ElasticOptions
from horovod.runner._driver.elastic.supervisor import ElasticSupervisor
from horovod.runner._driver.job import Job, JobResult
from horovod.runner._hosts import JoinOptions
from horovod.runner._output import Console


def lead_elastic_job(job: Job, options: JoinOptions, console: Console, coordinator: Coordinator) -> JobResult:
    assert options.elastic is not None
    elastic = ElasticOptions.from_options(options.elastic, sys.executable)
    elastic = elastic._replace(arrivals=options.arrivals_at(coordinator))
    return ElasticSupervisor(job, console, coordinator, elastic).run()
