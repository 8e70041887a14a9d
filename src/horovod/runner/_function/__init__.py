"""Running a Python function as a job, for horovod.run, Ray and Spark."""

from horovod.runner._function.caller import (
    FunctionJob,
    Parcel,
    as_variables,
    open_console,
    run_function,
    worker_command,
)
from horovod.runner._function.worker import CALL_FILE, Failure, describe_failure, rebuild_error, root_cause
