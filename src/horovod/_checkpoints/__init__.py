"""Keeping an elastic state's last commit on disk, for any framework. docs/preemption.md describes the format."""

from horovod._checkpoints.checkpointer import Checkpointer, checkpointer_for
from horovod._checkpoints.random_state import SeededIndex, repeat_restore_of_random_state
