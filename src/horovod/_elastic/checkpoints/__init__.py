"""Keeping an elastic state's last commit on disk, for any framework. docs/preemption.md describes the format."""

from horovod._elastic.checkpoints import identity, runs
from horovod._elastic.checkpoints.checkpointer import Checkpointer
from horovod._elastic.checkpoints.encoding import StoredPart, UntrustedFileError, encode, is_trusted, keep_trusted
from horovod._elastic.checkpoints.files import OpenFolder
from horovod._elastic.checkpoints.folder import CheckpointFolder
from horovod._elastic.checkpoints.magnitudes import largest_magnitude
from horovod._elastic.checkpoints.opening import RunOpener
from horovod._elastic.checkpoints.random_state import (
    SeededIndex,
    capture_random_state,
    repeat_restore_of_random_state,
    restore_random_state,
)
from horovod._elastic.checkpoints.settings import CLASS, Change, SettingsGroup, describe
from horovod._elastic.checkpoints.signals import SaveRequests
from horovod._elastic.checkpoints.transaction import on_success, transaction
