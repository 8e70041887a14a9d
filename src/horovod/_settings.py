"""What a user can set through the environment, read once at init()."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from horovod._errors import ArgumentError

REPORT = "ROUNDEL_REPORT"  # the variable that has workers measure where their time goes


def _choice(*choices: str) -> tuple[Callable[[str], str], str]:
    return lambda text: choices[choices.index(text.lower())], " or ".join(choices)


def _amount(text: str) -> float:
    if not (value := float(text)) >= 0:
        raise ValueError(text)
    return value


def _switch(text: str) -> bool:
    return ("0", "false", "no", "off", "1", "true", "yes", "on").index(text.lower()) >= 4


_SWITCH = _switch, "0 or 1"
_SECONDS = _amount, "a number of seconds"
_COUNT = lambda text: int(_amount(text)), "a whole number"
_PATH = str, "the name of a file"
_INTERFACES = str, "the names of network interfaces"
_BYTES = lambda text: int(_amount(text)), "a number of bytes"


def _setting(variable: str, default: Any, reader: tuple[Callable[[str], Any], str]) -> Any:
    return dataclasses.field(default=default, metadata={"variable": variable, "reader": reader})


@dataclasses.dataclass(frozen=True)
class Settings:
    transport: str = _setting("ROUNDEL_TRANSPORT", "auto", _choice("auto", "gloo", "nccl"))
    overlap: str = _setting("ROUNDEL_OVERLAP", "auto", _choice("auto", "always", "never"))
    bucket_bytes: int | None = _setting("HOROVOD_FUSION_THRESHOLD", None, _BYTES)
    autotune: bool = _setting("HOROVOD_AUTOTUNE", False, _SWITCH)
    autotune_log: str | None = _setting("HOROVOD_AUTOTUNE_LOG", None, _PATH)
    autotune_warm_up: int = _setting("HOROVOD_AUTOTUNE_WARMUP_SAMPLES", 1, _COUNT)
    autotune_steps: int = _setting("HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", 10, _COUNT)
    timeline: str | None = _setting("HOROVOD_TIMELINE", None, _PATH)
    marks_cycles: bool = _setting("HOROVOD_TIMELINE_MARK_CYCLES", False, _SWITCH)
    is_reported: bool = _setting(REPORT, False, _SWITCH)
    start_timeout: float = _setting("HOROVOD_START_TIMEOUT", 600.0, _SECONDS)
    is_stall_check_off: bool = _setting("HOROVOD_STALL_CHECK_DISABLE", False, _SWITCH)
    stall_warning: float = _setting("HOROVOD_STALL_CHECK_TIME_SECONDS", 60.0, _SECONDS)
    stall_limit: float = _setting("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0.0, _SECONDS)
    interfaces: str | None = _setting("HOROVOD_GLOO_IFACE", None, _INTERFACES)
    torch_interfaces: str | None = _setting("GLOO_SOCKET_IFNAME", None, _INTERFACES)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Settings:
        values = {}
        for field in dataclasses.fields(cls):
            variable, (read, expected) = field.metadata["variable"], field.metadata["reader"]
            if text := environment.get(variable, "").strip():
                try:
                    values[field.name] = read(text)
                except (ValueError, OverflowError):
                    raise ArgumentError(f"{variable} is {text!r}; set it to {expected}, or unset it.") from None
        return cls(**values)
