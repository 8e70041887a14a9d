"""horovodrun --list-checkpoints."""

from __future__ import annotations

from pathlib import Path

from horovod import _checkpoint_catalog as catalog
from horovod._control import name_ranks
from horovod._errors import ArgumentError


def describe_checkpoints(root: Path) -> str:
    """List the checkpoints of every state in the folder, under the command and settings that wrote them."""
    lines: list[str] = []
    last_heading = None
    for folder in catalog.state_folders(root).values():
        for checkpoint in catalog.checkpoints_in(folder):
            heading = _heading(checkpoint)
            if heading != last_heading:
                lines += heading
            last_heading = heading
            lines.append(f"  {checkpoint.path.relative_to(root)}  {', '.join(_facts(checkpoint))}")
    if not lines:
        raise ArgumentError(f"{root} holds no checkpoint; name the folder that was given to --checkpoint-dir")
    return "\n".join(map(_printable, lines))


def _heading(checkpoint: catalog.Checkpoint) -> list[str]:
    record, run = checkpoint.record, f"run {checkpoint.run_id}" if checkpoint.run_id else "first run"
    settings = [f"    {name} = {text}" for name, text in record.get("settings", {}).items()]
    return [f"{run}: {record.get('command', 'no record of its command')}", *settings]


def _facts(checkpoint: catalog.Checkpoint) -> list[str]:
    record = checkpoint.record
    facts = [f"step {record['step']:,}", record["time"]] if record else []
    facts.append(f"{checkpoint.ranks} {'rank' if checkpoint.ranks == 1 else 'ranks'}")
    if checkpoint.framework:
        facts.append(f"for {checkpoint.framework}")
    facts += [f"{name} {value:g}" for name, value in record.get("values", {}).items()]
    if checkpoint.is_finished:
        facts.append("finished")
    damage = checkpoint.find_damage()
    if damage:
        return [*facts, f"DAMAGED: {damage}"]
    if checkpoint.missing_ranks:
        facts.append(f"without the own values of {name_ranks(checkpoint.missing_ranks)}")
    return [*facts, "WEIGHTS NOT FINITE" if checkpoint.is_finite is False else "intact"]


def _printable(line: str) -> str:
    """A record may hold any text, and none of it may act on the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
