"""Carrying a setting that the user has changed into a resumed job.

[Note: Changed settings]
Loading a checkpoint overwrites what the script has just set, such as a learning rate. So a checkpoint records the
settings with which its script began, and a resume compares them with this script's. Each that differs has three values:
the old script's, the checkpoint's, and the new script's. If training has left the old one as it was, the new one is
used. Otherwise nobody but the user can say which is meant, and the job is refused.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import enum
import math
import numbers
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from horovod._errors import ArgumentError

CLASS = "class"  # the key of an object's class, which no resume can change
_DEEPEST, _LONGEST_TEXT = 6, 200
_HIDDEN = "<?>"  # stands for a part of a setting that cannot be compared, such as an array


def describe(value: Any, depth: int = 0) -> str | None:
    """Return text that is the same for equal settings in any process, or None for a value that is no setting."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if hasattr(value, "item") and hasattr(value, "shape"):  # a tensor, or one of NumPy's values
        return None if value.shape or getattr(value, "is_meta", False) else describe(value.item())
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        return str(int(number)) if number.is_integer() else repr(number)
    if value is None or isinstance(value, bool | str | bytes | os.PathLike | range | torch.dtype):
        return _shortened(repr(value))
    if isinstance(value, torch.device):
        return value.type  # Its index depends on the rank.
    if isinstance(value, type | types.FunctionType):
        return value.__qualname__
    return _describe_collection(value, depth) if depth < _DEEPEST else None


def _describe_collection(value: Any, depth: int) -> str | None:
    """One that holds nothing but arrays or unknown objects, such as an average of the weights, is no setting."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        return None
    described = [describe(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value)]
    if described and not any(described):
        return None
    texts = [text or _HIDDEN for text in described]
    if isinstance(value, Mapping):
        pairs = sorted(f"{describe(key, depth + 1)}: {text}" for key, text in zip(value, texts, strict=True))
        return _shortened(f"{{{', '.join(pairs)}}}")
    return _shortened(f"[{', '.join(texts if isinstance(value, list | tuple) else sorted(texts))}]")


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    digest = xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))
    return f"{text[: _LONGEST_TEXT - 20]}...{_HIDDEN if _HIDDEN in text else ''} {digest}"


class Change(NamedTuple):
    """How a setting differs from that of the script which wrote the checkpoint."""

    key: str
    old: str
    has_other_size: bool  # The job has another number of ranks.
    size_ratio: float | None  # It is set if the setting has changed in proportion to the number of ranks.


class SettingsGroup:
    """The settings of one object of a state. A subclass reads and writes them on the live object."""

    # A script may compute such values anew at each start, as it does a time or the epoch of a checkpoint of its own.
    may_be_computed = False

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.recorded: dict[str, str] = {}  # the settings of the script that wrote the checkpoint
        values = self.read()
        texts = {key: describe(value) for key, value in values.items()}
        self.texts = {key: text for key, text in texts.items() if text is not None}
        self.initial = {key: copy.deepcopy(values[key]) for key in self.texts}

    def read(self) -> dict[str, Any]:
        raise NotImplementedError

    def write(self, key: str, value: Any) -> None:
        raise NotImplementedError

    def note_load(self) -> None:
        """The checkpoint has just been loaded into the live object."""

    def present_text(self, key: str) -> str | None:
        return describe(self.read().get(key))

    def is_unambiguous(self, change: Change) -> bool:
        """Whether the new value can be used in the state that has just been loaded."""
        present = self.present_text(change.key)
        # Training may have changed a part that cannot be compared.
        return present in (change.old, self.texts[change.key]) and _HIDDEN not in str(present)

    def adopt(self, changes: Sequence[Change]) -> None:
        for change in changes:
            self.write(change.key, copy.deepcopy(self.initial[change.key]))

    def keep_saved(self, change: Change) -> None:
        """The load has put the checkpoint's value in place. Where it has not, this raises ArgumentError."""


def record_of(groups: Sequence[SettingsGroup]) -> dict[str, str]:
    return {f"{group.prefix}.{key}": text for group in groups for key, text in group.texts.items()}


class SettingsComparison:
    """The differences between this script's settings and a checkpoint's. See [Note: Changed settings]."""

    def __init__(self, groups: Sequence[SettingsGroup], recorded: Mapping[str, str], size_ratio: float) -> None:
        self._changes: list[tuple[SettingsGroup, Change]] = []
        for group in groups:
            group.recorded = {key: recorded.get(f"{group.prefix}.{key}", text) for key, text in group.texts.items()}
            for key, text in group.texts.items():
                old = group.recorded[key]
                if old != text:
                    ratio = size_ratio if size_ratio != 1 and _has_ratio(text, old, size_ratio) else None
                    self._changes.append((group, Change(key, old, size_ratio != 1, ratio)))
        self._loaded: list[str | None] = []

    def __bool__(self) -> bool:
        return bool(self._changes)

    def refuse_other_classes(self) -> None:
        others = [_words(group, change) for group, change in self._changes if change.key == CLASS]
        if others:
            raise ArgumentError(f"{'; '.join(others)}.")

    def note_loaded_values(self) -> None:
        """Call this after the load. A setting that a reset callback changes afterwards is left to that callback."""
        for group, _ in self._changes:
            group.note_load()
        self._loaded = [group.present_text(change.key) for group, change in self._changes]

    def apply(self, choice: str | None, is_same_script: bool) -> str:
        """Return a line that says what was done. `choice` is the user's: "new", "saved" or None."""
        used, kept, reset, unclear = [], [], [], []
        for (group, change), loaded in zip(self._changes, self._loaded, strict=True):
            present = group.present_text(change.key)
            if present != loaded:
                if present != group.texts[change.key]:
                    reset.append((group, change))
            elif choice == "saved" or (choice is None and group.may_be_computed and is_same_script):
                group.keep_saved(change)
                if loaded != group.texts[change.key]:
                    kept.append((group, change))
            elif choice == "new" or group.is_unambiguous(change):
                used.append((group, change))
            else:
                unclear.append(f"{_words(group, change)} (the checkpoint has {loaded})")
        if unclear:
            raise ArgumentError(
                "The script's settings have changed, and training has moved on from the old ones: "
                f"{'; '.join(unclear)}. Pass --changed-settings new to use the script's values from here on, or "
                "--changed-settings saved to keep the checkpoint's. --weights-from or --start-afresh begins a new run."
            )
        for group in dict.fromkeys(group for group, _ in used):
            group.adopt([change for its_group, change in used if its_group is group])
        outcomes = {
            "using the script's new settings": used,
            "keeping the checkpoint's values": kept,
            "using the reset callbacks' values": reset,
        }
        lines = [f"{what}: {', '.join(_words(*pair) for pair in pairs)}" for what, pairs in outcomes.items() if pairs]
        return "; ".join(lines)


def _words(group: SettingsGroup, change: Change) -> str:
    return f"{group.prefix}.{change.key} began as {change.old} and is now {group.texts[change.key]}"


def _has_ratio(new: str, old: str, ratio: float) -> bool:
    try:
        return math.isclose(float(new), float(old) * ratio)
    except ValueError:
        return False
