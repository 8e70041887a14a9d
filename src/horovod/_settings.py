"""The settings that a user can give in the environment, and the parsers for their values.

Workers read the settings once, in init(). The launcher uses the same parsers for its flags and its config file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from horovod._errors import ArgumentError

REPORT = "ROUNDEL_REPORT"  # makes the workers measure where their time goes


class Parser(NamedTuple):
    """Converts the text of a flag, a config file entry or a variable."""

    convert: Callable[[str], Any]
    expected: str  # the valid values, in words

    def __call__(self, text: str) -> Any:
        try:
            return self.convert(text)
        except (ValueError, OverflowError):
            raise ValueError(f"needs {self.expected}, not {text!r}") from None


def one_of(*choices: str) -> Parser:
    """Accept one of these words in any case."""
    lowered = [choice.lower() for choice in choices]
    return Parser(lambda text: choices[lowered.index(text.lower())], " or ".join(choices))


def whole_number(least: int = 0, most: float = math.inf) -> Parser:
    """Accept only digits, for a number within these bounds."""

    def convert(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ValueError(text)
        return int(text)

    return Parser(convert, f"a whole number, {f'at least {least}' if most == math.inf else f'from {least} to {most}'}")


def _non_negative(text: str) -> float:
    if not (value := float(text)) >= 0:
        raise ValueError(text)
    return int(value) if value.is_integer() else value


def _finite(text: str) -> float:
    if (value := _non_negative(text)) == math.inf:
        raise ValueError(text)
    return value


def _switch(text: str) -> bool:
    return ("0", "false", "no", "off", "1", "true", "yes", "on").index(text.lower()) >= 4


SWITCH = Parser(_switch, "true or false (1 or 0)")
NUMBER = Parser(_finite, "a number, at least 0, such as 2 or 0.5")
TIME_LIMIT = Parser(_non_negative, "a number of seconds, at least 0, such as 2, 0.5 or inf")
COUNT = Parser(lambda text: int(_finite(text)), "a whole number, at least 0")
LOG_LEVEL = one_of("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
PATH = Parser(str, "the name of a file")
_INTERFACES = Parser(str, "the names of network interfaces")
_BYTES = COUNT._replace(expected="a number of bytes")


def read_variable(variable: str, parser: Parser, environment: Mapping[str, str] = os.environ) -> Any:
    """Return the variable's value, or None if it is unset or blank. Raises ArgumentError for a bad value."""
    if not (text := environment.get(variable, "").strip()):
        return None
    try:
        return parser(text)
    except ValueError:
        raise ArgumentError(f"{variable} is {text!r}; set it to {parser.expected}, or unset it.") from None


@contextlib.contextmanager
def variables_set(changes: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a block."""
    before = {name: os.environ[name] for name in changes if name in os.environ}
    try:
        os.environ.update(changes)
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)


def _setting(variable: str, default: Any, parser: Parser) -> Any:
    return dataclasses.field(default=default, metadata={"variable": variable, "parser": parser})


@dataclasses.dataclass(frozen=True)
class Settings:
    transport: str = _setting("ROUNDEL_TRANSPORT", "auto", one_of("auto", "gloo", "nccl"))
    overlap: str = _setting("ROUNDEL_OVERLAP", "auto", one_of("auto", "always", "never"))
    bucket_bytes: int | None = _setting("HOROVOD_FUSION_THRESHOLD", None, _BYTES)
    autotune: bool = _setting("HOROVOD_AUTOTUNE", False, SWITCH)
    autotune_log: str | None = _setting("HOROVOD_AUTOTUNE_LOG", None, PATH)
    autotune_warm_up: int = _setting("HOROVOD_AUTOTUNE_WARMUP_SAMPLES", 1, COUNT)
    autotune_steps: int = _setting("HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", 10, COUNT)
    timeline: str | None = _setting("HOROVOD_TIMELINE", None, PATH)
    marks_cycles: bool = _setting("HOROVOD_TIMELINE_MARK_CYCLES", False, SWITCH)
    is_reported: bool = _setting(REPORT, False, SWITCH)
    has_checks: bool = _setting("ROUNDEL_CHECKS", True, SWITCH)
    detects_nan: bool = _setting("ROUNDEL_DETECT_NAN", False, SWITCH)
    checkpoint_dir: str | None = _setting("ROUNDEL_CHECKPOINT_DIR", None, PATH)
    checkpoint_seconds: float = _setting("ROUNDEL_CHECKPOINT_EVERY", 300.0, TIME_LIMIT)
    start_timeout: float = _setting("HOROVOD_START_TIMEOUT", 600.0, TIME_LIMIT)
    is_stall_check_off: bool = _setting("HOROVOD_STALL_CHECK_DISABLE", False, SWITCH)
    stall_warning: float = _setting("HOROVOD_STALL_CHECK_TIME_SECONDS", 60.0, TIME_LIMIT)
    stall_limit: float = _setting("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0.0, TIME_LIMIT)
    interfaces: str | None = _setting("HOROVOD_GLOO_IFACE", None, _INTERFACES)
    torch_interfaces: str | None = _setting("GLOO_SOCKET_IFNAME", None, _INTERFACES)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Settings:
        values = {
            field.name: read_variable(field.metadata["variable"], field.metadata["parser"], environment)
            for field in dataclasses.fields(cls)
        }
        return cls(**{name: value for name, value in values.items() if value is not None})
