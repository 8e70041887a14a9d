"""What a rank tells the others about its gradients: a summary in the usual pass or step, and all in any other."""

from __future__ import annotations

import bisect
import itertools
import marshal
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash

from horovod._control import match_rule
from horovod._core import overlaps_itself
from horovod._torch_private import version_of
from horovod.torch._gradients.checksums import EditChecks
from horovod.torch._gradients.early_edits import may_be_clipped_zeros, was_clipped_after_an_edit
from horovod.torch._gradients.state import (
    IN_FLIGHT,
    LOCAL,
    ParameterState,
    TrackedOptimizer,
    dense_gradients,
    records_among,
)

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
    accumulated_on_stale_grads: bool = (
        False  # the pass added to gradients that have been stepped with, and were not cleared
    )
    # The rest is filled in at step() only.
    kept: tuple[int, ...] = ()  # the gradients that were reduced before
    kept_sparse: tuple[tuple[int, int], ...] = ()
    # For each kept gradient that may have changed: its number, its checksum, and whether it counts as replaced.
    edited: tuple[tuple[int, int, bool], ...] = ()
    discarded: tuple[tuple[int, int], ...] = ()  # pairs of a number and the time of its last discarded reduction
    edited_sums: tuple[tuple[tuple[int, int], int], ...] = ()  # the items of TrackedOptimizer.edited_sums
    has_made_a_pass: bool = False
    clipped_after_edit: tuple[
        int, ...
    ] = ()  # the edited gradients that were clipped after an earlier edit; general path only
    refusal: str | None = None  # why this rank's step must not be taken

    def digest(self) -> int:
        """Equal metadata has the same digest in every process, which Python's hash() does not give for text or None."""
        return xxhash.xxh3_64_intdigest(marshal.dumps(tuple(self), 2))  # Later versions encode shared objects apart.


class StepExtras(NamedTuple):
    """What travels with a step's request, and may differ between ranks even in the usual step."""

    loss: float | None = None  # of a closure
    has_loss_on_gpu: bool = False
    seconds: float = 0.0  # since the last step, while autotuning
    have_edits_differed: bool = False  # in an earlier step on a GPU; see [Note: Edited gradients]
    learning_rates: tuple[float | None, ...] = ()  # of the optimizer's groups
    # These two say what the script has done since a sharded optimizer's last step.
    has_written_weights: bool = False
    has_loaded_state: bool = False


class ExtrasByRank(Mapping[int, StepExtras]):
    """The StepExtras of each rank that has not joined. If all ranks sent the same, `sent` holds it only once."""

    def __init__(self, ranks: Sequence[int], sent: list[StepExtras]) -> None:
        self.ranks, self.sent = ranks, sent
        self.copies = len(ranks) // len(sent)  # the number of ranks that each item of `sent` stands for

    def __len__(self) -> int:
        return len(self.ranks)

    def __iter__(self) -> Iterator[int]:
        return iter(self.ranks)

    def __getitem__(self, rank: int) -> StepExtras:
        at = bisect.bisect_left(self.ranks, rank)
        if at == len(self.ranks) or self.ranks[at] != rank:
            raise KeyError(rank)
        return self.sent[at // self.copies]


class Summary(NamedTuple):
    """What the ranks compare to learn that a pass or a step is the usual one. See [Note: The usual step]."""

    sync_count: int
    plan_number: int
    metadata_digest: int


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
    optimizer: TrackedOptimizer, checks: EditChecks, is_exact: bool
) -> tuple[SyncMetadata, list[ParameterState]]:
    """Sort an optimizer's gradients into those that were reduced, and the local ones, which are returned."""
    local, assigned, kept, kept_sparse = [], [], [], []
    suspects: list[tuple[ParameterState, torch.Tensor, bool]] = []
    cleared_at = optimizer.cleared_at
    untouched = {record for record in records_among(optimizer.states) if record.is_untouched_result()}
    others = [state for state in optimizer.states if state.record not in untouched]
    for state in others:
        record = state.record  # It is read directly, since a clipped step comes here for every gradient.
        gradient, is_fresh = state.parameter().grad, record.reduced_at > cleared_at
        if gradient is None:
            if is_fresh:
                state.note_discard()
            continue
        if record.status is LOCAL or record.status is IN_FLIGHT:
            local.append(state)
            continue
        is_same = gradient is record.reduced[state.index]()
        is_untouched = is_same and version_of(gradient) == record.versions[state.index]
        if not (is_fresh or is_untouched):
            assigned.append(state)
            continue
        kept.append(state.number)
        if gradient.is_sparse:
            kept_sparse.append((state.number, gradient.sparse_dim()))
        if not (is_fresh and is_untouched):  # a write through `.data` leaves no mark, so an old one is suspect too
            suspects.append((state, gradient, not (is_fresh and is_same)))
    for state in assigned:
        if was_clipped_after_an_edit(state) and not may_be_clipped_zeros(state):
            state.note_early_edit()
    _make_writable(assigned)
    checksums = checks.checksums(optimizer.number, [gradient for _, gradient, _ in suspects], is_exact)
    metadata = SyncMetadata(
        STEP,
        kept=tuple(sorted(itertools.chain(kept, *[record.numbers for record in untouched]))),
        kept_sparse=tuple(kept_sparse),
        edited=tuple([(s.number, mark, is_new) for (s, _, is_new), mark in zip(suspects, checksums, strict=True)]),
        discarded=tuple(sorted(optimizer.discarded.items())),
        edited_sums=tuple(sorted(optimizer.edited_sums.items())),
        has_made_a_pass=optimizer.passes > 0,
        refusal=optimizer.refusal or None,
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


def union_of_local(everyone: Sequence[SyncMetadata]) -> tuple[tuple[int, ...], dict[int, int]]:
    """The dense gradients to reduce, in the order in which autograd produced them, and the sparse ones.

    A gradient that is dense on any rank is reduced as a dense one.
    """
    lists = list(dict.fromkeys(peer.dense for peer in everyone if peer.dense))
    dense = lists[0] if len(lists) == 1 else tuple(dict.fromkeys(number for numbers in lists for number in numbers))
    sparse = {number: dim for peer in everyone for number, dim in peer.sparse}
    if sparse:
        for number in dense:
            sparse.pop(number, None)
    return dense, sparse
