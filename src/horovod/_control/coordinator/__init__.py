"""The server at which a job's workers meet. It takes no part in collectives."""

from horovod._control.coordinator import trace_file
from horovod._control.coordinator.server import Coordinator
