"""Groups of ranks that run collectives together."""

from horovod._core.process_sets import ProcessSet, global_process_set
from horovod._core.session import add_process_set, remove_process_set

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]
