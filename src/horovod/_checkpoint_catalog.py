"""Reading what a folder of checkpoints holds. The launcher uses this too, so it imports no framework."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

import xxhash

from horovod._errors import ArgumentError

VERSION = 2
FRAMEWORK_VERSION = 3  # of a receipt that lists a framework's own files. See [Note: A framework's files].
Label = tuple[int, int]  # the number of the sync, over all runs in the folder, and of the commit since that sync
PARTIAL, REMOVING = ".partial", ".removing"  # suffixes of a checkpoint
WRITING = ".writing"  # the suffix of a file that is not whole yet
FINISHED = "finished"  # This file is added to a checkpoint when the function that trains has returned.
OWN_FILE = re.compile(rf"(rank-\d+\.(pt|json)|{FINISHED})((\.\d+)?\{WRITING})?")
RUN_FILE = "roundel-run.json"  # See [Note: Runs].
CHUNK_BYTES = 2**22

_NAME = re.compile(rf"checkpoint-(\d{{4,}})-(\d{{8,}})(\{PARTIAL}|\{REMOVING})?")
_RECEIPT = re.compile(r"rank-(\d+)\.json")


@dataclasses.dataclass
class Checkpoint:
    """One checkpoint, as its receipts describe it. A receipt is the JSON file beside a rank's part."""

    path: Path
    receipts: dict[int, dict[str, Any]]  # those that can be read, by rank

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        matches = filter(None, map(_RECEIPT.fullmatch, names_in(path)))
        receipts = {int(match[1]): _read_receipt(path / match[0]) for match in matches}
        return cls(path, {rank: receipt for rank, receipt in receipts.items() if receipt is not None})

    @property
    def ranks(self) -> int:
        return max((receipt["ranks"] for receipt in self.receipts.values()), default=0)

    @property
    def record(self) -> dict[str, Any]:
        """What is known of the job that wrote it. It is empty in format 1."""
        return dict(self.receipts.get(0, {}).get("record", {}))

    @property
    def framework(self) -> str | None:
        """The library in whose format it is, or None for the checkpoint of an elastic state."""
        return self.receipts.get(0, {}).get("framework")

    @property
    def framework_files(self) -> dict[str, str]:
        """The hash of each file that the framework wrote, by its path. A path that leads elsewhere is left out."""
        files, inside = self.receipts.get(0, {}).get("files"), self.path.resolve()
        listed = files.items() if isinstance(files, dict) else ()
        return {name: digest for name, digest in listed if inside in (inside / name).resolve().parents}

    @property
    def run_id(self) -> str:
        return next((str(receipt.get("run", "")) for receipt in self.receipts.values()), "")

    @property
    def missing_ranks(self) -> list[int]:
        """The ranks that did not write their own part."""
        if self.framework:  # Its one part has every rank's values.
            return []
        written = {rank for rank, receipt in self.receipts.items() if receipt.get("writer", rank) == rank}
        return [rank for rank in range(self.ranks) if rank not in written]

    @property
    def is_sufficient(self) -> bool:
        """Whether its parts hold all that a job needs from every rank. See [Note: Missing ranks]."""
        covered = {covered for rank, receipt in self.receipts.items() for covered in receipt.get("covers", [rank])}
        return 0 in self.receipts and covered.issuperset(range(self.ranks))

    @property
    def is_finite(self) -> bool | None:
        """Whether its weights are finite. Format 1 does not say."""
        answers = {receipt.get("is_finite") for receipt in self.receipts.values()}
        if False in answers:
            return False
        return None if None in answers else True

    @property
    def is_finished(self) -> bool:
        return (self.path / FINISHED).exists() or bool(self.record.get("is_finished"))

    def find_damage(self) -> str | None:
        """Read every part, and say what is wrong, if anything."""
        if not self.is_sufficient:
            return f"rank-{min(self.missing_ranks, default=0)}.json is missing or cannot be read"
        try:
            for rank, receipt in self.receipts.items():
                if (receipt["ranks"], receipt["xxh3_64"]) != (self.ranks, hash_of_file(self.path / f"rank-{rank}.pt")):
                    return f"rank-{rank}.pt does not match rank-{rank}.json"
            for name, digest in self.framework_files.items():
                if hash_of_file(self.path / name) != digest:
                    return f"{name} does not match rank-0.json"
        except OSError as error:
            return str(error)
        return None


def hash_of_file(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _read_receipt(path: Path) -> dict[str, Any] | None:
    try:
        receipt = json.loads(path.read_bytes())
        if receipt["version"] <= (FRAMEWORK_VERSION if "framework" in receipt else VERSION):
            return dict(receipt) if int(receipt["ranks"]) == receipt["ranks"] > 0 and receipt["xxh3_64"] else None
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return None
    raise ArgumentError(f"{path.parent} has format {receipt['version']}, from a later Roundel. Upgrade to resume it.")


def names_in(folder: Path) -> list[str]:
    """Another rank may rename or remove a folder at any time, and then it counts as empty."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def name_of(label: Label) -> str:
    return f"checkpoint-{label[0]:04}-{label[1]:08}"


def labelled_paths(folder: Path) -> list[tuple[Label, Path]]:
    """Everything that is named like a checkpoint, with or without a suffix, oldest first."""
    labels = {folder / name: label_of(folder / name) for name in names_in(folder)}
    return sorted((label, path) for path, label in labels.items() if label is not None)


def next_sync(folder: Path) -> int:
    return 1 + max((label[0] for label, _ in labelled_paths(folder)), default=0)


def label_of(path: Path) -> Label | None:
    match = _NAME.fullmatch(path.name)
    return None if match is None else (int(match[1]), int(match[2]))


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """The checkpoints that have their final name, oldest first. A folder with none of Roundel's files is left out."""
    paths = [path for _, path in labelled_paths(folder) if not path.suffix]
    return [Checkpoint.read(path) for path in paths if any(name.startswith("rank-") for name in own_files_in(path))]


def own_files_in(folder: Path) -> list[str]:
    return [name for name in names_in(folder) if OWN_FILE.fullmatch(name)]


def folder_of_state(root: Path, name: str) -> Path:
    return root if name == "1" else root / f"state-{name}"


def state_folders(root: Path) -> dict[str, Path]:
    """The folder of each state that has one, by the state's name."""
    folders = [root / name for name in sorted(names_in(root)) if name.startswith("state-")]
    return {"1": root} | {folder.name.removeprefix("state-"): folder for folder in folders if folder.is_dir()}
