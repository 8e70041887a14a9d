"""Keeping a worker's PerRank values at the same commit as the rest of its state.

A loss can strike when only some ranks have saved a commit. The shared state then becomes rank 0's, which may be one
commit ahead of this worker's or one behind. So a worker copies its own values before a vote that precedes each commit,
and keeps the copy before that too. One of the two belongs to whichever commit rank 0 has.
"""

from __future__ import annotations

from typing import Any

from horovod._core import CommitVote, engine_of, global_process_set, objects


class OwnCommits:
    def __init__(self) -> None:
        self._values: dict[int, dict[str, Any]] = {}  # by the number of the commit
        self._saved = self._prepared = 0

    def prepare(self, values: dict[str, Any]) -> None:
        """A collective before each commit. `values` is a copy of what the commit will hold."""
        self._values = {number: value for number, value in self._values.items() if number == self._saved}
        self._values[self._saved + 1] = values  # This stands if the vote ends on rank 0 and fails here.
        # A rank that has waited in join() has missed commits, so its number is not the highest.
        self._prepared = max(number for (number,) in engine_of(global_process_set).run(CommitVote((self._saved + 1,))))
        self._values[self._prepared] = self._values.pop(self._saved + 1)

    def note_save(self) -> None:
        self._saved = self._prepared

    def at_roots_commit(self, has_rolled_back: bool) -> dict[str, Any] | None:
        """A collective in each generation. Return this worker's values at the commit that rank 0 went back to."""
        own = self._saved if has_rolled_back else None
        return self._values.get(objects.allgather_object(own, "elastic.commit", global_process_set)[0])
