"""The samples that TensorFlow and Keras give to [Note: Checks], and `--detect-nan`."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from horovod._core import Digests, Engine, ProcessSet, Replica, SampleSeries, is_initialized, progress, rank, session
from horovod._keras.backends.base import Writer

_FIRST_CHECK = 9  # It is late enough for a script that broadcasts after its first batch.
_MOST_SERIES = 256
_WEIGHTS_FIX = (
    "Once every variable exists, call hvd.broadcast_variables() or use BroadcastGlobalVariablesCallback. After join(), "
    "broadcast the variables of an optimizer that is not a DistributedOptimizer. Give all ranks the same learning "
    "rate. Register a variable that is meant to differ as local."
)
# A script may wrap a new tape in every step, so a series belongs to the variables and not to a tape or an optimizer.
_series: weakref.WeakKeyDictionary[Engine, dict[Hashable, SampleSeries]] = weakref.WeakKeyDictionary()


def take_samples(
    engine: Engine,
    process_set: ProcessSet,
    labels: tuple[str, ...],
    gradients: Sequence[torch.Tensor],
    read_weights: Callable[[slice], list[torch.Tensor | None]],
    write_weight: Writer | None,
    compares_weights: bool,
) -> None:
    """Count a step, before its gradients are reduced. `labels` name the variables that `read_weights` selects from."""
    if (sender := session.current().samples) is None:
        return
    known = _series.setdefault(engine, {})
    if (series := known.get(labels)) is None or not series.is_current(engine):
        if series is None and len(known) >= _MOST_SERIES:
            return
        series = known[labels] = SampleSeries(sender, engine, process_set.process_set_id, _FIRST_CHECK)
    if series.advance():
        counts = collections.Counter(labels)
        names = [label if counts[label] == 1 else f"{label} (number {at})" for at, label in enumerate(labels)]

        def read(part: slice) -> dict[str, torch.Tensor]:
            return {
                name: weight for name, weight in zip(names[part], read_weights(part), strict=True) if weight is not None
            }

        write = None if write_weight is None else lambda name, values: write_weight(names.index(name), values)
        series.check_weights(engine, Replica(read, write, _WEIGHTS_FIX), progress.steps + 1, compares_weights)
    if series.samples_gradients_at(series.step):
        series.send_gradients([Digests(gradients)], progress.steps + 1)


def detects_nan() -> bool:
    return is_initialized() and session.current().settings.detects_nan


def refuse_nan(gradients: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Raise for the first of this rank's own gradients that is not finite."""
    progress.used_settings.add("detects_nan")
    for label, gradient in gradients:
        if not gradient.isfinite().all():
            raise FloatingPointError(
                f"--detect-nan: in step {progress.steps + 1}, the gradient of {label!r} is NaN or infinite on rank "
                f"{rank()}. Steps count from 1, and this one has not changed the weights."
            )
