"""Comparing a trainer's settings with those of the job that wrote its checkpoint.

[Note: A trainer's settings]
The start of a setting's name says what a change to it does at a resume.
- `fixed.` gives the checkpoint's place in the data, or its tensors, their meaning. A change is refused.
- `length.` says how long to train, and the script's value is used.
- `optimizer.` is in the checkpoint, and the framework's own resume overwrites the script's value.
- `script.` is in no checkpoint, so only the script's value can be used.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from horovod._checkpoint_catalog import Checkpoint
from horovod._elastic.checkpoints import describe
from horovod._errors import ArgumentError
from horovod._trainers.framework import Framework

NEW_RUN = "--weights-from or --start-afresh begins a new run."


def optimizer_settings(framework: Framework) -> dict[str, Any]:
    """Call this before a checkpoint is loaded into the optimizers."""
    state = framework.common_loop_state()
    settings: dict[str, Any] = {}
    for number, (optimizer, groups) in enumerate(zip(framework.optimizers(), state["options"], strict=True)):
        settings[f"fixed.optimizer {number}"] = type(getattr(optimizer, "optimizer", optimizer)).__name__
        for key in groups[0] if groups else ():
            is_scheduled = key == "lr" and all("initial_lr" in group for group in groups)  # A warm-up begins it at 0.
            if not is_scheduled:
                settings[f"optimizer.{number}.{key}"] = [group.get(key) for group in groups]
    for number, (scheduler, values) in enumerate(zip(framework.schedulers(), state["schedulers"], strict=True)):
        settings[f"fixed.scheduler {number}"] = type(scheduler).__name__
        settings |= {f"optimizer.scheduler {number}.{key}": each for key, each in values.items() if key[0] != "_"}
    return settings | {"fixed.schedulers": len(state["schedulers"])}


def described(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: text for name, value in settings.items() if (text := describe(value)) is not None}


def compare(checkpoint: Checkpoint, present: Mapping[str, str], choice: str | None, is_same_script: bool) -> str:
    """Return a line that says what is done about the changes, or raise. `choice` is that of --changed-settings."""
    recorded = checkpoint.record["settings"]

    def changes(kind: str) -> str:
        names = [
            name for name in present if name.startswith(kind) and recorded.get(name, present[name]) != present[name]
        ]
        return ", ".join(f"{name} began as {recorded[name]} and is now {present[name]}" for name in names)

    fixed, length, optimizer, script = map(changes, ("fixed.", "length.", "optimizer.", "script."))
    if fixed:
        raise ArgumentError(f"{checkpoint.path} does not fit this script: {fixed}. Undo that change. {NEW_RUN}")
    if optimizer and choice != "saved":
        is_resized = length and changes("optimizer.scheduler")
        caution = " The old schedule may end before the new last step." if is_resized else ""
        raise ArgumentError(
            f"The script's settings have changed: {optimizer}. {checkpoint.framework} takes these from the checkpoint, "
            "so --changed-settings new cannot be honoured. Pass --changed-settings saved to keep the old."
            f"{caution} {NEW_RUN}"
        )
    # The same script may compute a value anew at each start, such as a time.
    if script and not (optimizer or is_same_script or choice == "new"):
        raise ArgumentError(
            f"The script's settings have changed: {script}. A checkpoint cannot put these back, so --changed-settings "
            f"saved cannot be honoured. Pass --changed-settings new to use them from here on. {NEW_RUN}"
        )
    outcomes = {
        "using the script's new settings": ", ".join(filter(None, (length, script))),
        "keeping the checkpoint's values": optimizer,
    }
    return "; ".join(f"{outcome}: {words}" for outcome, words in outcomes.items() if words)
