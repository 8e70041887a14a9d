"""The settings object that the executors' create_settings() methods return."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any


@dataclasses.dataclass
class Settings:
    timeout_s: float = 30
    placement_group_timeout_s: float = 100
    nics: str | Collection[str] | None = None
    # The rest is for elastic jobs.
    min_num_proc: int = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float | None = 600
    cooldown_range: Sequence[float] | None = None
    discovery: Any = None  # has find_available_hosts_and_slots()
