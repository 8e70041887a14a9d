"""What ranks tell each other about their gradients, and what follows from it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from horovod._control import match_rule
from horovod._core import overlaps_itself
from horovod._torch_private import version_of
from horovod.torch._gradients.checksums import EditChecks, Norms
from horovod.torch._gradients.slots import Policy, Slot, dense_gradients

BUCKET = match_rule(1, withdrawable=True)
PASS = match_rule(2, withdrawable=True, shadows=True)
STEP = match_rule(3, shadows=True)


class Report(NamedTuple):
    """Parameters appear by number."""

    rule: int  # of the operation in which this rank waits
    rewrapped: bool = False  # an optimizer was wrapped since the last report
    dense: tuple[int, ...] = ()  # gradients that are still local
    sparse: tuple[tuple[int, int], ...] = ()  # the same, each with its sparse_dim
    kept: tuple[int, ...] = ()  # gradients that were reduced before
    edited: tuple[tuple[int, int, bool], ...] = ()  # those of them that may have changed: fingerprint, and replaced
    kept_sparse: tuple[tuple[int, int], ...] = ()
    norms: tuple[Norms, ...] = ()  # of earlier steps' edited gradients on a GPU
    loss: float | None = None
    has_loss_on_gpu: bool = False
    seconds: float = 0.0  # since the last step, while autotuning


def local_gradients(slots: Sequence[Slot]) -> dict[str, tuple[object, ...]]:
    if dense_gradients(slots) is not None:
        return {"dense": tuple([slot.number for slot in slots])}
    dense, sparse = [], []
    for slot in slots:
        if (gradient := slot.gradient()) is None:
            slot.is_local = False
        elif gradient.is_sparse:
            sparse.append((slot.number, gradient.sparse_dim()))
        else:
            dense.append(slot.number)
    return {"dense": tuple(dense), "sparse": tuple(sparse)}


def gradients_at_step(
    slots: Sequence[Slot], policy: Policy, checks: EditChecks, is_exact: bool
) -> dict[str, tuple[object, ...]]:
    local, by_hand, kept, kept_sparse = [], [], [], []
    cleared_at = policy.cleared_at
    suspects: list[tuple[Slot, torch.Tensor, bool]] = []
    for slot in slots:
        if (gradient := slot.parameter().grad) is None:
            continue
        if slot.is_local:
            local.append(slot)
            continue
        is_same, is_fresh = gradient is slot.reduced(), slot.reduced_at > cleared_at
        is_untouched = is_same and version_of(gradient) == slot.version
        if not is_fresh and not is_untouched:
            by_hand.append(slot)
            continue
        kept.append(slot.number)
        if gradient.is_sparse:
            kept_sparse.append((slot.number, gradient.sparse_dim()))
        if not (is_fresh and is_untouched):  # a write through `.data` leaves no mark, so an old one is suspect too
            suspects.append((slot, gradient, not (is_fresh and is_same)))
    _make_writable(by_hand)
    prints = checks.checksums([gradient for _, gradient, _ in suspects], is_exact)
    edited = tuple((slot.number, mark, replaced) for (slot, _, replaced), mark in zip(suspects, prints, strict=True))
    facts = {"kept": tuple(kept), "edited": edited, "kept_sparse": tuple(kept_sparse), "norms": checks.arrived()}
    return local_gradients(local + by_hand) | facts


def warn_of_early_edits(slots: Sequence[Slot]) -> None:
    for slot in slots:
        gradient = slot.gradient() if slot.is_local and slot.version >= 0 else None
        if gradient is not None and version_of(gradient) != slot.version and (gradient.is_sparse or gradient.any()):
            warnings.warn(
                f"The gradient of {slot.name!r} was edited before it was reduced, so clipping or unscaling saw this "
                "rank's part only. That happens after fewer passes than backward_passes_per_step, or when another "
                "rank skips backward() and runs a collective. Call optimizer.synchronize() on every rank first.",
                stacklevel=2,
            )
            return


def _make_writable(by_hand: Sequence[Slot]) -> None:
    """torch.autograd.grad() may return an expanded tensor, or one tensor for two parameters."""
    addresses = set()
    for slot in by_hand:
        slot.share = 1.0
        parameter = slot.parameter()
        if not (gradient := parameter.grad).is_sparse:
            if gradient.data_ptr() in addresses or overlaps_itself(gradient):
                parameter.grad = gradient.clone(memory_format=torch.contiguous_format)
            addresses.add(gradient.data_ptr())


def union(reports: Sequence[Report]) -> tuple[tuple[int, ...], dict[int, int]]:
    """The dense gradients to reduce, in the order of their making, and the sparse ones. Dense on any rank wins."""
    lists = list(dict.fromkeys(report.dense for report in reports if report.dense))
    dense = lists[0] if len(lists) == 1 else tuple(dict.fromkeys(number for each in lists for number in each))
    sparse = {number: dim for report in reports for number, dim in report.sparse}
    for number in dense if sparse else ():
        sparse.pop(number, None)
    return dense, sparse


def diverged(reports: Sequence[Report]) -> dict[int, bool]:
    """The reduced gradients on which the ranks no longer agree, and for each whether some rank replaced it."""
    first = reports[0]
    if all(report.kept == first.kept and report.edited == first.edited for report in reports):
        return {}
    states = [dict.fromkeys(report.kept, (None, False)) | {n: rest for n, *rest in report.edited} for report in reports]
    found = {}
    for number in dict.fromkeys(number for state in states for number in state):
        seen = [state.get(number, ("none", False)) for state in states]
        if len({mark for mark, _ in seen}) > 1:
            found[number] = any(replaced for _, replaced in seen)
    return found
