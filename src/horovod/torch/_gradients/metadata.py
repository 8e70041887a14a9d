"""What a rank tells the others about its gradients when a backward pass or a step is not the usual one."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from horovod._control import match_rule
from horovod._core import overlaps_itself
from horovod._torch_private import version_of
from horovod.torch._gradients.checksums import EditChecks
from horovod.torch._gradients.state import LOCAL, REDUCED, ParameterState, TrackedOptimizer, dense_gradients

# The three requests through which gradients travel. A rank that waits in a later one shadows the earlier ones.
BUCKET = match_rule(1, withdrawable=True)
PASS = match_rule(2, withdrawable=True, shadows=True)
STEP = match_rule(3, shadows=True)


class SyncMetadata(NamedTuple):
    """One rank's account of its gradients. Each parameter is identified by its number in the registry."""

    rule: int  # of the operation in which this rank waits
    has_new_layout: bool = False  # an optimizer was wrapped, or a parameter was resized, cast or moved
    dense: tuple[int, ...] = ()  # the gradients that are still local
    sparse: tuple[tuple[int, int], ...] = ()  # the same for sparse ones, each with its sparse_dim
    is_on_old_results: bool = False  # the pass added to gradients that have been stepped with, and were not cleared
    # The rest is filled in at step() only.
    kept: tuple[int, ...] = ()  # the gradients that were reduced before
    kept_sparse: tuple[tuple[int, int], ...] = ()
    # For each kept gradient that may have changed: its number, its checksum, and whether it counts as replaced.
    edited: tuple[tuple[int, int, bool], ...] = ()
    discarded: tuple[tuple[int, int], ...] = ()  # pairs of a number and the time of its last discarded reduction
    has_made_a_pass: bool = False


def with_local(metadata: SyncMetadata, states: Sequence[ParameterState]) -> SyncMetadata:
    if dense_gradients(states) is not None:
        return metadata._replace(dense=tuple([state.number for state in states]))
    dense, sparse = [], []
    for state in states:
        if (gradient := state.gradient()) is None:
            state.forget()
        elif gradient.is_sparse:
            sparse.append((state.number, gradient.sparse_dim()))
        else:
            dense.append(state.number)
    return metadata._replace(dense=tuple(dense), sparse=tuple(sparse))


def describe_step(
    owner: TrackedOptimizer, checks: EditChecks, is_exact: bool
) -> tuple[SyncMetadata, list[ParameterState]]:
    """Sort an optimizer's gradients into those that were reduced, and the local ones, which are returned."""
    local, assigned, kept, kept_sparse = [], [], [], []
    suspects: list[tuple[int, torch.Tensor, bool]] = []
    cleared_at = owner.cleared_at
    for state in owner.states:
        gradient, is_fresh = state.parameter().grad, state.reduced_at > cleared_at
        if gradient is None:
            if is_fresh:
                state.note_discard()
            continue
        if state.status is not REDUCED and state.is_local():
            local.append(state)
            continue
        is_same = gradient is state.reduced()
        is_untouched = is_same and version_of(gradient) == state.version
        if not (is_fresh or is_untouched):
            assigned.append(state)
            continue
        kept.append(state.number)
        if gradient.is_sparse:
            kept_sparse.append((state.number, gradient.sparse_dim()))
        if not (is_fresh and is_untouched):  # a write through `.data` leaves no mark, so an old one is suspect too
            suspects.append((state.number, gradient, not (is_fresh and is_same)))
    _make_writable(assigned)
    checksums = checks.checksums([gradient for _, gradient, _ in suspects], is_exact)
    metadata = SyncMetadata(
        STEP,
        kept=tuple(kept),
        kept_sparse=tuple(kept_sparse),
        edited=tuple([(n, mark, is_new) for (n, _, is_new), mark in zip(suspects, checksums, strict=True)]),
        discarded=tuple(sorted(owner.discarded.items())),
        has_made_a_pass=owner.passes > 0,
    )
    return metadata, local + assigned


def _make_writable(assigned: Sequence[ParameterState]) -> None:
    """torch.autograd.grad() may return an expanded tensor, or one tensor for two parameters."""
    addresses = set()
    for state in assigned:
        state.treat_as_own()
        parameter = state.parameter()
        if not (gradient := parameter.grad).is_sparse:
            if gradient.data_ptr() in addresses or overlaps_itself(gradient):
                parameter.grad = gradient.clone(memory_format=torch.contiguous_format)
            addresses.add(gradient.data_ptr())


def warn_of_early_edits(states: Sequence[ParameterState]) -> None:
    for state in states:
        gradient = state.gradient() if state.status is LOCAL and state.version >= 0 else None
        if gradient is not None and version_of(gradient) != state.version and (gradient.is_sparse or gradient.any()):
            warnings.warn(
                f"The gradient of {state.name!r} was edited before it was reduced, so clipping or unscaling saw this "
                "rank's part only. That happens after fewer passes than backward_passes_per_step, or when another "
                "rank skips backward() and runs a collective. Call optimizer.synchronize() on every rank first.",
                stacklevel=2,
            )
            return


def union_of_local(everyone: Sequence[SyncMetadata]) -> tuple[tuple[int, ...], dict[int, int]]:
    """The dense gradients to reduce, in the order in which autograd produced them, and the sparse ones.

    A gradient that is dense on any rank is reduced as a dense one.
    """
    lists = list(dict.fromkeys(each.dense for each in everyone if each.dense))
    dense = lists[0] if len(lists) == 1 else tuple(dict.fromkeys(number for each in lists for number in each))
    sparse = {number: dim for each in everyone for number, dim in each.sparse}
    for number in dense if sparse else ():
        sparse.pop(number, None)
    return dense, sparse
