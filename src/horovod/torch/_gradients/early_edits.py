"""Noticing that the script edited a gradient before it was reduced.

[Note: Early edits]
Clipping one rank's part of a gradient does not give the clipped whole, and Roundel cannot tell a harmless edit from a
clip. So step() raises on every rank after any edit of a gradient that was still local, unless the script made it inside
no_sync(). There are two ways to see such an edit:

- A pass has left the gradient local. Its identity and version counter are recorded then, and compared just before the
  next pass adds to it, and at step(). A write through `.data` changes neither, so a few gradients are hashed too.
- The script has assigned the gradient, so nothing was recorded. PyTorch's clipping functions record what they are
  given.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import weakref
from collections.abc import Collection, Iterable, Sequence

import torch

from horovod._core import is_capturing
from horovod._torch_private import version_of
from horovod.torch._gradients.checksums import checksum
from horovod.torch._gradients.state import LOCAL, REDUCED, ParameterState, TrackedOptimizer, records_among

_HASHED_GRADIENTS, _LARGEST_HASHED = 8, 2**16  # The second is a number of elements.

Reference = weakref.ref[torch.Tensor]
# By id(), each tensor that a clipping function was given, and its version just before the latest such call.
_clipped: dict[int, tuple[Reference, int]] = {}
_most_clipped = 1024  # Beyond this many entries, those of freed tensors are dropped.
_all_early_edits: weakref.WeakSet[EarlyEdits] = weakref.WeakSet()


class EarlyEdits:
    """Follows the gradients that one process set's passes have left local."""

    def __init__(self) -> None:
        self._recorded: dict[ParameterState, tuple[Reference, int]] = {}  # each gradient, and its version
        self._checksums: dict[ParameterState, int] = {}
        self._edited: dict[ParameterState, None] = {}
        self._allows_assignment = False
        _all_early_edits.add(self)

    def record(self, states: Collection[ParameterState], allows_assignment: bool = False) -> None:
        """With `allows_assignment`, another tensor in place of a recorded one counts as assigned, and not as edited."""
        self._allows_assignment = allows_assignment
        found = {state: gradient for state in states if not state.work and (gradient := state.gradient()) is not None}
        self._recorded = dict(zip(found, _references_and_versions(found.values()), strict=True))
        small = (pair for pair in found.items() if pair[1].is_cpu and pair[1].numel() <= _LARGEST_HASHED)
        hashed = itertools.islice(small, _HASHED_GRADIENTS)
        self._checksums = {state: checksum(gradient.detach()) for state, gradient in hashed}

    def forget_checksums(self) -> None:
        self._checksums = {}

    def compare(self, added_to: Collection[ParameterState]) -> None:
        """Find the edits since record(). Autograd has changed the gradients in `added_to`, so those are left out."""
        if not self._recorded:
            return
        if added_to:
            self._recorded = {state: self._recorded[state] for state in self._recorded.keys() - added_to}
        for state, (reference, version) in list(self._recorded.items()):
            gradient = state.gradient()
            if gradient is None or (self._allows_assignment and gradient is not reference()):
                self._edited.pop(state, None)
                continue
            is_same = gradient is reference() and version_of(gradient) == version
            if is_same and state in self._checksums:
                is_same = self._checksums[state] == checksum(gradient.detach())
            if is_same or state.status is not LOCAL:
                continue
            if has_nonzero([gradient]):
                self._edited[state] = None
            else:  # This is zero_grad(set_to_none=False) on the model.
                self._edited.pop(state, None)

    def forget(self, optimizer: TrackedOptimizer) -> ParameterState | None:
        """Stop following an optimizer's gradients. Return one that was edited, if there is any."""
        if not self._recorded and not self._edited:
            return None
        edited = [state for state in self._edited if state.optimizer is optimizer]
        self._recorded = {
            state: recorded for state, recorded in self._recorded.items() if state.optimizer is not optimizer
        }
        self._edited = {state: None for state in self._edited if state.optimizer is not optimizer}
        return min(edited, key=operator.attrgetter("number"), default=None)


def _references_and_versions(tensors: Collection[torch.Tensor]) -> Iterable[tuple[Reference, int]]:
    return zip(map(weakref.ref, tensors), map(version_of, tensors), strict=True)


def drop_references() -> None:
    """Call this before swap_tensors(), which refuses a tensor that has a weak reference."""
    _clipped.clear()
    for early_edits in _all_early_edits:
        early_edits.record(())


def _values_of(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def has_nonzero(gradients: Iterable[torch.Tensor | None]) -> bool:
    return any(_values_of(gradient).any() for gradient in gradients if gradient is not None)


def record_clipping(tensors: Sequence[torch.Tensor]) -> None:
    """One of PyTorch's functions is about to clip these tensors, or to read their norm."""
    global _most_clipped
    if len(_clipped) > _most_clipped:
        for key in [key for key, (reference, _) in _clipped.items() if reference() is None]:
            del _clipped[key]
        _most_clipped = max(_most_clipped, 4 * (len(_clipped) + len(tensors)))
    with contextlib.suppress(RuntimeError):  # An inference tensor has no version, and is no gradient.
        _clipped.update(zip(map(id, tensors), _references_and_versions(tensors), strict=True))


def record_unscaling(states: Sequence[ParameterState]) -> None:
    """GradScaler.unscale_() changes no version counter. Make it count as clipping, except on a reduction's result."""
    others = [record.members() for record in records_among(states) if not record.is_untouched_result()]
    changed = [state for state in itertools.chain(*others) if state.status is not REDUCED or not state.holds_result()]
    gradients = [gradient for state in changed if (gradient := state.gradient()) is not None]
    record_clipping(gradients)
    for gradient in gradients:
        torch.autograd.graph.increment_version(gradient)


def was_clipped_after_an_edit(state: ParameterState) -> bool:
    """Whether one of PyTorch's functions clipped the gradient when it was not the plain result of a reduction."""
    gradient = state.gradient()
    reference, clipped_at = _clipped.get(id(gradient), (None, 0))
    if gradient is None or reference is None or reference() is not gradient:
        return False
    if clipped_at == version_of(gradient):  # Only its norm was read.
        return False
    return gradient is not state.reduced() or clipped_at > state.version


def may_be_clipped_zeros(state: ParameterState) -> bool:
    """zero_grad(set_to_none=False) leaves zeros in an unused parameter's gradient, and clipping those is harmless.

    They become NaN if another gradient has overflowed. A CUDA graph's capture cannot read them, but its warm-up has.
    """
    gradient = state.gradient()
    if gradient is None or is_capturing():
        return True
    return not _values_of(gradient).nan_to_num().any()


def forget_clipping(states: Iterable[ParameterState]) -> None:
    if _clipped:
        for state in states:
            _clipped.pop(id(state.gradient()), None)
