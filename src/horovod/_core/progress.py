"""The one place that counts a process's optimizer steps and commits, whichever library makes them."""

from __future__ import annotations

from collections.abc import Callable

from horovod._core.timing import timer


class Progress:
    """A listener is called after each step or commit, on the thread that made it."""

    def __init__(self) -> None:
        self.steps = 0  # of all optimizers
        self.commits = 0  # of all elastic states
        self.missed_commits = 0  # those that others have made since this rank's last, while it waited in join()
        self.sends_whole_gradients = False  # Some gradients went with no compression that a report could advise.
        self.is_torch_script = False  # Plain optimizers make the steps, beside a group of torch.distributed.
        self.used_settings: set[str] = set()  # See Status.used_settings.
        self.step_listeners: list[Callable[[], None]] = []
        self.commit_listeners: list[Callable[[], None]] = []

    def note_step(self) -> None:
        self.steps += 1
        timer.end_step()
        for listener in self.step_listeners:
            listener()

    def note_commit(self) -> None:
        self.commits += 1
        for listener in self.commit_listeners:
            listener()


progress = Progress()
