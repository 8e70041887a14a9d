"""The hosts that get no new worker for now, because one failed there."""

from __future__ import annotations

import math

_SHORTEST_SECONDS = 0.1  # doubling must start from something


class Blacklist:
    """A host's cooldown starts at the low end of the range, and doubles with each failure up to the high end."""

    def __init__(self, cooldown: tuple[float, float] | None) -> None:
        self._cooldown = cooldown
        self._until: dict[str, float] = {}
        self._last: dict[str, float] = {}

    def add(self, host: str, now: float) -> float:
        """Return the seconds until the host is free. Failures during a cooldown count as one."""
        if not self.holds(host, now):
            if self._cooldown is None:
                self._last[host] = math.inf
            else:
                low, high = self._cooldown
                self._last[host] = min(high, max(low, 2 * self._last.get(host, 0.0), _SHORTEST_SECONDS))
            self._until[host] = now + self._last[host]
        return self._until[host] - now

    def holds(self, host: str, now: float) -> bool:
        return now < self._until.get(host, -math.inf)
