"""Groups of ranks that run collectives together."""

from horovod._core import ProcessSet, add_process_set, global_process_set, remove_process_set
from horovod._core import find_process_set as find_process_set  # A pickled ProcessSet names this.

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]
