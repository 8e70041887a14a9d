"""The settings that a user can give in the environment, and the parsers for their values.

Workers read the settings once, in init(). The launcher uses the same parsers for its flags and its config file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from horovod import _variables
from horovod._errors import ArgumentError

REPORT = "ROUNDEL_REPORT"  # makes the launcher say where the time went
RUN_COMMAND = "ROUNDEL_RUN_COMMAND"  # stands for a worker's command line in checkpoints, if the worker runs a function
NO_CHECKPOINTS = (
    "--checkpoint-dir kept nothing, because the script never called a function under hvd.elastic.run, nor the train() "
    "or fit() of a Trainer that has all the ranks"
)
GRACE_SECONDS = 30.0  # how long the workers have to save when their job ends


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


def _local_folder(text: str) -> str:
    if not text or re.match(r"[a-zA-Z][\w+.-]+:/", text):
        raise ValueError(text)
    return os.path.abspath(os.path.expanduser(text))


class BestValue(NamedTuple):
    """The value of a state by which the best checkpoint is chosen."""

    name: str
    direction: str  # "min" or "max"

    def loss_of(self, value: float) -> float:
        """Return a number that is lower for a better value."""
        return math.inf if math.isnan(value) else value if self.direction == "min" else -value


def _best_value(text: str) -> BestValue:
    name, direction = text.split(":")
    if not name.isidentifier() or direction not in ("min", "max"):
        raise ValueError(text)
    return BestValue(name, direction)


SWITCH = Parser(_switch, "true or false (1 or 0)")
NUMBER = Parser(_finite, "a number, at least 0, such as 2 or 0.5")
TIME_LIMIT = Parser(_non_negative, "a number of seconds, at least 0, such as 2, 0.5 or inf")
COUNT = Parser(lambda text: int(_finite(text)), "a whole number, at least 0")
LOG_LEVEL = one_of("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
PATH = Parser(str, "the name of a file")
FOLDER = Parser(_local_folder, "a folder that is mounted on every host, and no URL")
BEST_VALUE = Parser(_best_value, "a value of the state and min or max, such as val_loss:min")
SETTINGS_CHOICE = one_of("new", "saved")
_INTERFACES = Parser(str, "the names of network interfaces")
_START_SECONDS = 600.0
_START_LIMIT = Parser(lambda text: _non_negative(text) or _START_SECONDS, TIME_LIMIT.expected)  # as for the flag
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
    is_watched: bool = _setting(_variables.WATCH, True, SWITCH)
    has_checks: bool = _setting("ROUNDEL_CHECKS", True, SWITCH)
    detects_nan: bool = _setting("ROUNDEL_DETECT_NAN", False, SWITCH)
    checkpoint_dir: str | None = _setting("ROUNDEL_CHECKPOINT_DIR", None, FOLDER)
    checkpoint_seconds: float = _setting("ROUNDEL_CHECKPOINT_EVERY", 300.0, TIME_LIMIT)
    kept_checkpoints: int = _setting("ROUNDEL_KEEP_CHECKPOINTS", 2, whole_number(1))
    best_value: BestValue | None = _setting("ROUNDEL_KEEP_BEST", None, BEST_VALUE)  # noqa: RUF009
    starts_afresh: bool = _setting("ROUNDEL_START_AFRESH", False, SWITCH)
    resume_from: str | None = _setting("ROUNDEL_RESUME_FROM", None, FOLDER)
    weights_from: str | None = _setting("ROUNDEL_WEIGHTS_FROM", None, FOLDER)
    changed_settings: str | None = _setting("ROUNDEL_CHANGED_SETTINGS", None, SETTINGS_CHOICE)
    grace_seconds: float = _setting("ROUNDEL_GRACE_SECONDS", GRACE_SECONDS, TIME_LIMIT)
    start_timeout: float = _setting("HOROVOD_START_TIMEOUT", _START_SECONDS, _START_LIMIT)
    is_stall_check_off: bool = _setting("HOROVOD_STALL_CHECK_DISABLE", False, SWITCH)
    stall_warning: float = _setting("HOROVOD_STALL_CHECK_TIME_SECONDS", 60.0, TIME_LIMIT)
    stall_limit: float = _setting("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0.0, TIME_LIMIT)
    interfaces: str | None = _setting("HOROVOD_GLOO_IFACE", None, _INTERFACES)
    torch_interfaces: str | None = _setting("GLOO_SOCKET_IFNAME", None, _INTERFACES)

    def __post_init__(self) -> None:
        starts = {
            "--start-afresh": self.starts_afresh,
            "--resume-from": self.resume_from,
            "--weights-from": self.weights_from,
        }
        given = [flag for flag, value in starts.items() if value]
        if len(given) > 1:
            raise ArgumentError(f"{' and '.join(given)} each say where the job starts. Give one of them.")
        if self.checkpoint_dir is None and (self.resume_from or self.weights_from or self.best_value):
            raise ArgumentError("--resume-from, --weights-from and --keep-best need a --checkpoint-dir.")

    def flags_without_a_folder(self) -> list[str]:
        """The flags that have been given, and have no effect because there is no --checkpoint-dir."""
        is_given = {
            "--checkpoint-every": self.checkpoint_seconds != Settings.checkpoint_seconds,
            "--keep-checkpoints": self.kept_checkpoints != Settings.kept_checkpoints,
            "--start-afresh": self.starts_afresh,
            "--changed-settings": self.changed_settings is not None,
        }
        return [flag for flag in is_given if is_given[flag] and self.checkpoint_dir is None]

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Settings:
        values = {
            field.name: read_variable(field.metadata["variable"], field.metadata["parser"], environment)
            for field in dataclasses.fields(cls)
        }
        return cls(**{name: value for name, value in values.items() if value is not None})


def variable_of(setting: str) -> str:
    """Return the name of the variable that sets this field of Settings."""
    return str(Settings.__dataclass_fields__[setting].metadata["variable"])
