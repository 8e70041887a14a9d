"""horovodrun --max-restarts: starting a whole job again after it has failed."""

from __future__ import annotations

import secrets
from collections.abc import Callable

from horovod import _variables
from horovod.runner._driver.job import Job, JobResult
from horovod.runner._output import Console


def run_with_restarts(job: Job, most: int, run: Callable[[Job], JobResult], console: Console) -> JobResult:
    """Call `run` until the job succeeds, ends for good, or has been restarted `most` times. Return the last result."""
    restarts, launch_id = 0, secrets.token_hex(8)
    while True:
        variables = job.variables | {_variables.RESTART_COUNT: str(restarts), _variables.LAUNCH_ID: launch_id}
        result = run(job._replace(variables=variables, is_restart=restarts > 0, may_restart=restarts < most))
        if not result.exit_code or result.is_final or restarts == most:
            return result
        restarts += 1
        console.log.error(result.message)
        console.log.warning(f"restart {restarts} of {most}: starting the whole job again")
