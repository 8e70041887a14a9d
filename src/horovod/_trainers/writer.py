"""Writing a snapshot as a checkpoint, with all ranks or as a survivor."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from horovod import _checkpoint_catalog as catalog
from horovod._core import global_process_set, objects, rank
from horovod._elastic.checkpoints import largest_magnitude
from horovod._errors import HorovodInternalError
from horovod._trainers import staging
from horovod._trainers.buffers import Buffers
from horovod._trainers.framework import Framework
from horovod._trainers.records import Pieces, opened
from horovod._trainers.start import Start
from horovod._trainers.values import Sample


@dataclasses.dataclass
class Snapshot:
    """All of the job's state at the end of a step or an epoch, but for the weights and the optimizers' tensors."""

    label: catalog.Label
    step: int
    is_epoch_end: bool
    loop: dict[str, Any]
    records: list[Pieces]
    sample: Sample
    may_stop: bool = True  # False if the trainer's wish to stop may be the script's answer to a signal
    is_written: bool = False


class Writer:
    """See [Note: A framework's files]."""

    def __init__(self, start: Start, framework: Framework, buffers: Buffers) -> None:
        self._start, self._framework, self._buffers = start, framework, buffers
        self._is_sharded = framework.is_sharded()
        # Some models begin with -inf in a parameter, as a mask.
        self._infinite_at_first = {name for name, largest in self._magnitudes().items() if largest == math.inf}

    def write_together(self, snapshot: Snapshot, facts: dict[str, Any]) -> str | None:
        """A collective. Return the reason if no checkpoint was written."""
        folder = self._start.folder
        with contextlib.ExitStack() as stack:

            def prepare() -> None:
                if rank() == 0:
                    stack.enter_context(staging.turn_to_write(folder.path))

            place = staging.staging_in(folder.path)
            if fault := _first_fault(prepare):
                return fault
            if fault := _first_fault(lambda: self._save(place if rank() == 0 or self._is_sharded else None, snapshot)):
                return fault
            is_finite = all(_gather(self._is_finite()))
            return _first_fault(lambda: self._publish(place, snapshot, facts, is_finite) if rank() == 0 else None)

    def write_alone(self, snapshot: Snapshot, facts: dict[str, Any]) -> Path | None:
        """Return the checkpoint's path, or None if another rank has written this one or a later one."""
        folder = self._start.folder
        with staging.turn_to_write(folder.path) as place:
            if any(label >= snapshot.label and not path.suffix for label, path in catalog.labelled_paths(folder.path)):
                return None
            self._save(place, snapshot)
            return self._publish(place, snapshot, facts, self._is_finite())

    def _save(self, place: Path | None, snapshot: Snapshot) -> None:
        records = [opened(pieces) for pieces in self._buffers.completed(snapshot.records)]
        with self._buffers.replaced_by(records[0]):
            self._framework.save(place, snapshot.loop, records)

    def _publish(self, place: Path, snapshot: Snapshot, facts: dict[str, Any], is_finite: bool) -> Path | None:
        start, ranks = self._start, len(snapshot.records)
        if start.folder.has_final(snapshot.label):  # One rank has written it at a signal.
            return None
        now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        record = start.record | {"time": now, "step": snapshot.step}
        if start.source is not None and start.is_other_commands_result(snapshot.step):
            record["command"] = start.source.record["command"]
        part = {"is_epoch_end": snapshot.is_epoch_end, "may_stop": snapshot.may_stop, "loop": snapshot.loop, **facts}
        receipt = {"framework": self._framework.name, "run": start.run_id, "ranks": ranks, "covers": list(range(ranks))}
        part["records"] = [opened(pieces) for pieces in self._buffers.completed(snapshot.records)]
        staging.seal(place, part, receipt | {"is_finite": is_finite, "record": record})
        return start.folder.adopt(place, snapshot.label)

    def _magnitudes(self) -> dict[str, float]:
        weights = self._framework.model().named_parameters()
        return {
            name: largest_magnitude(each.to_local() if hasattr(each, "to_local") else each) for name, each in weights
        }

    def _is_finite(self) -> bool:
        return all(
            largest < math.inf or (largest == math.inf and name in self._infinite_at_first)
            for name, largest in self._magnitudes().items()
        )


def _gather(value: Any) -> list[Any]:
    return objects.allgather_object(value, "checkpoint", global_process_set)


def _first_fault(act: Callable[[], object]) -> str | None:
    """A collective. An error on one rank becomes a result on all, unless it is the loss of a rank."""
    fault = None
    try:
        act()
    except HorovodInternalError:
        raise
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    return next(filter(None, _gather(fault)), None)
