"""The planner, which decides what to run after each negotiation cycle.

It does no I/O and is deterministic, so ranks that give it the same request lists get the same plans.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from horovod._control import can_shadow, is_strict, is_withdrawable, priority_of, shadows_others

Key = tuple[str, Hashable]  # the kind of operation, and its name or number
Request = tuple[Key, Hashable, int, Any]  # A request is an Operation's key, spec, rule and detail.
# A request list holds a rank's new requests, and the key of the one on which it has begun to block.
RequestList = tuple[Sequence[Request], Key | None]
ELSEWHERE: Key = ("elsewhere", 0)  # A rank gives this as that key when it is blocked in another process set.


class Matched(NamedTuple):
    """Every rank has made this request or can shadow it, and the specs agree."""

    key: Key
    spec: Hashable
    details: dict[int, Any]  # of the ranks that asked, in the order in which they did; the others shadow


class Mismatch(NamedTuple):
    """The ranks disagree about this request, so it fails on all that made it."""

    key: Key
    sides: dict[tuple[Key, Hashable], list[int]]  # the ranks behind each version of the request
    joined: list[int]  # ranks that are in join() and cannot shadow it


class Withdrawn(NamedTuple):
    """This request is cancelled without an error, because every rank is blocked."""

    key: Key


Action = Matched | Mismatch | Withdrawn


@dataclasses.dataclass(slots=True)
class _Entry:
    serial: int  # counts the entries, in the order in which they were first requested
    rule: int
    specs: dict[int, Hashable]
    details: dict[int, Any]


class RequestMatcher:
    def __init__(self, size: int) -> None:
        self._size, self._serials = size, itertools.count()
        self.unmatched: dict[Key, _Entry] = {}
        self._shadowing: dict[Key, _Entry] = {}  # the unmatched requests that can shadow others
        self._blocked: dict[int, Key] = {}

    def advance(self, table: Sequence[RequestList]) -> list[Action]:
        """Take every rank's request list from one cycle, and return the actions to carry out, in order."""
        touched: dict[Key, _Entry] = {}
        for rank, (requests, blocked_on) in enumerate(table):
            for key, spec, rule, detail in requests:
                if (entry := self.unmatched.get(key)) is None:
                    entry = self.unmatched[key] = _Entry(next(self._serials), rule, {}, {})
                    if shadows_others(rule):
                        self._shadowing[key] = entry
                entry.specs[rank], entry.details[rank] = spec, detail
                touched[key] = entry
            if blocked_on is not None:
                self._blocked[rank] = blocked_on

        shadowing = {rank: entry.rule for entry in self._by_rule(self._shadowing.values()) for rank in entry.specs}
        candidates = self.unmatched if shadowing else touched
        complete = [(key, entry) for key, entry in candidates.items() if self._is_complete(entry, shadowing)]
        # Requests that all ranks made in one order run in that order, however they were spread over the cycles.
        complete.sort(key=lambda item: (priority_of(item[1].rule), item[1].serial))
        actions: list[Action] = [self._decide(key, entry) for key, entry in complete]
        if not actions and len(self._blocked) == self._size:
            actions = self._resolve_standstill()
        for action in actions:
            del self.unmatched[action.key]
            self._shadowing.pop(action.key, None)
        if self._blocked:
            self._blocked = {rank: key for rank, key in self._blocked.items() if key in self.unmatched}
        return actions

    @staticmethod
    def _by_rule(entries: Iterable[_Entry]) -> list[_Entry]:
        return sorted(entries, key=lambda entry: entry.rule)

    def _is_complete(self, entry: _Entry, shadowing: dict[int, int]) -> bool:
        if not (absent := self._size - len(entry.specs)):
            return True
        if absent > len(shadowing):
            return False
        return absent == sum(
            rank not in entry.specs and can_shadow(rule, entry.rule) for rank, rule in shadowing.items()
        )

    def _decide(self, key: Key, entry: _Entry) -> Action:
        specs = list(entry.specs.values())
        agreed = specs.count(specs[0]) == len(specs)
        if agreed and (len(specs) == self._size or not is_strict(entry.rule)):
            return Matched(key, specs[0], entry.details)
        joined = [rank for rank in range(self._size) if rank not in entry.specs] if agreed else []
        return Mismatch(key, self._sides([key]), joined)

    def _sides(self, keys: Iterable[Key]) -> dict[tuple[Key, Hashable], list[int]]:
        sides: dict[tuple[Key, Hashable], list[int]] = {}
        for key in keys:
            for rank, spec in sorted(self.unmatched[key].specs.items()):
                sides.setdefault((key, spec), []).append(rank)
        return sides

    def _resolve_standstill(self) -> list[Action]:
        """Withdraw requests or report a mismatch. Every rank is blocked and nothing matches, so waiting cannot help."""
        awaited = sorted({key for key in self._blocked.values() if key in self.unmatched}, key=repr)
        if withdrawable := [rule for key in awaited if is_withdrawable(rule := self.unmatched[key].rule)]:
            return [
                Withdrawn(key)
                for key, entry in self.unmatched.items()
                if is_withdrawable(entry.rule) and entry.rule <= min(withdrawable)
            ]
        names = {name for _, name in self._blocked.values()}
        if len(names) == 1 and isinstance(names.pop(), str):  # The ranks gave one name to different collectives.
            return [Mismatch(key, self._sides(awaited), []) for key in awaited]
        return []
