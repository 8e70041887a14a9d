"""Deciding at step() what to do about gradients that ranks edited or discarded after they were reduced.

[Note: Discarded passes]
A backward pass is reduced with the other ranks' passes before anyone can know whether its rank will keep it. If one
rank then throws the result away and the others do not, they hold a part that it did not mean to train on, and it has
lost theirs. Neither can be undone. So each rank remembers the latest result that it threw away for each parameter,
and step() raises on every rank if those differ. An edit between two passes counts too, since it cannot be told from a
zero_grad() in place once autograd has added to it.

One case is caught in time. A pass that adds to the last step's gradients, while other ranks have cleared theirs, is
most likely made for another purpose and about to be cleared. It stays local, and is reduced later if it is kept.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import NoReturn

import torch

from horovod._control import JOIN, name_ranks
from horovod._core import Communicator, ReduceOp, user_line
from horovod._errors import MismatchError
from horovod.torch._gradients.metadata import SyncMetadata
from horovod.torch._gradients.state import ParameterState, TrackedOptimizer


@dataclasses.dataclass
class Repairs:
    """What makes the ranks' gradients alike again, by parameter number."""

    assigned: list[int] = dataclasses.field(default_factory=list)  # these count as local, and are reduced
    weights: dict[int, float] = dataclasses.field(default_factory=dict)  # this rank's weight in a sum over the ranks


def diverged(active: Sequence[SyncMetadata]) -> dict[int, bool]:
    """The reduced gradients on which the ranks no longer agree, and for each whether some rank replaced it."""
    first = active[0]
    if all(each.kept == first.kept and each.edited == first.edited for each in active):
        return {}
    views = [dict.fromkeys(each.kept, (None, False)) | {n: rest for n, *rest in each.edited} for each in active]
    found = {}
    for number in dict.fromkeys(number for view in views for number in view):
        seen = [view.get(number, ("none", False)) for view in views]
        if len({checksum for checksum, _ in seen}) > 1:
            found[number] = any(is_replaced for _, is_replaced in seen)
    return found


class StepComparison:
    """The metadata of all ranks at one step. Its methods are collectives."""

    def __init__(
        self,
        communicator: Communicator,
        ranks: Sequence[int],
        states: dict[int, ParameterState],
        leaders: dict[int, int],
        everyone: Sequence[SyncMetadata],
        local: Collection[int],
    ) -> None:
        self._communicator, self._ranks, self._states = communicator, ranks, states
        self._leaders, self._everyone, self._local = leaders, everyone, local
        self._active = {at: each for at, each in enumerate(everyone) if each.rule != JOIN}
        self.diverged = diverged(list(self._active.values()))

    def refuse_discards(self, owner: TrackedOptimizer | None) -> None:
        """See [Note: Discarded passes]. `owner` is None on a rank that has joined."""
        if len({each.discarded for each in self._active.values()}) > 1:
            times = {at: dict(each.discarded) for at, each in self._active.items()}
            edited = {at: {number for number, _, _ in each.edited} for at, each in self._active.items()}
            for number in sorted({number for each in times.values() for number in each}):
                latest = max(each.get(number, 0) for each in times.values())
                discarders = [at for at in times if times[at].get(number) == latest]
                # A rank that has not added to a gradient since sees its own change as an edit.
                editors = [at for at in times if number in self._local and number in edited[at]]
                self._refuse_unless_harmless(number, {*discarders, *editors}, owner)
        if self.diverged:
            self._refuse_zeroing(owner)

    def _refuse_zeroing(self, owner: TrackedOptimizer | None) -> None:
        """model.zero_grad(set_to_none=False) looks like any other edit, until the values are read."""
        edited = [number for number, _, _ in self._everyone[self._communicator.rank].edited if number in self.diverged]
        gradients = [self._states[number].gradient() for number in edited if self._states[number].is_fresh()]
        has_zeroed = any(each is not None for each in gradients) and not _has_nonzero(gradients)
        if owner is not None and has_zeroed:
            owner.discard_lines = owner.backward_line, user_line()
        numbers = self._communicator.allgather_object(edited[0] if has_zeroed else None)
        if zeroers := {at for at, number in enumerate(numbers) if number is not None}:
            self._refuse_unless_harmless(numbers[min(zeroers)], zeroers, owner)

    def _refuse_unless_harmless(self, number: int, discarders: set[int], owner: TrackedOptimizer | None) -> None:
        keepers = [at for at in self._active if at not in discarders]
        # Ranks that made no pass, and received the gradient inside step(), take the leader's final one in any case.
        follow_a_discarder = self._leaders.get(number) in discarders and number not in self._local
        if keepers and not (follow_a_discarder and not any(self._active[at].has_made_a_pass for at in keepers)):
            self._refuse(number, discarders, keepers, owner)

    def _refuse(
        self, number: int, discarders: set[int], keepers: list[int], owner: TrackedOptimizer | None
    ) -> NoReturn:
        if owner is not None:  # a script that goes on starts afresh
            owner.cleared_at = owner.reduced_at
        made_at, found_at = self._communicator.allgather_object(owner and owner.discard_lines)[min(discarders)]
        raise MismatchError(
            f"{name_ranks(self._ranks[at] for at in discarders)} cleared or changed the gradient of "
            f"{self._states[number].name!r} after it had been reduced, as zero_grad() does, and "
            f"{name_ranks(self._ranks[at] for at in keepers)} did not. It came from backward() at {made_at}, and was "
            f"gone by {found_at}. The ranks' parts cannot be separated again, so no step was taken. Run a pass that "
            "is not for training inside `with optimizer.no_sync():`, or use torch.autograd.grad(). To drop a batch, "
            "skip its backward(), or call zero_grad() on every rank."
        )

    def repairs(self) -> Repairs:
        """Equal edits need no repair. Unequal ones are averaged, unless all ranks copy a leader's gradient."""
        repairs, own = Repairs(), self._communicator.rank
        held = [set(each.kept) for each in self._everyone]
        for number in dict.fromkeys(n for each in self._everyone for n in each.kept if n not in self._local):
            state, leader = self._states[number], self._leaders.pop(number, None)
            if leader is not None and number in held[leader]:
                repairs.weights[number] = float(leader == own)
            elif leader is not None and leader in self._active:
                if own in self._active:
                    state.parameter().grad = None
            elif number in self.diverged:
                _warn_if_summed(state)
                if self.diverged[number]:
                    state.treat_as_own()
                    repairs.assigned.append(number)
                else:
                    repairs.weights[number] = 1 / len(self._active)
        return repairs


def note_changes_before_shadowing(changed: Sequence[ParameterState]) -> None:
    """This rank changed these results, and takes part in a further pass of other ranks without making one itself.

    Autograd has added nothing here, so the values show whether they were cleared, or only edited, as by clipping.
    """
    edited = [each for each in changed if each.gradient() is not None and each.gradient() is each.reduced()]
    if len(edited) == len(changed) and _has_nonzero([each.gradient() for each in edited]):
        warnings.warn(
            "This rank edited its gradients, as clipping does, and then another rank made a further backward pass, so "
            "the edit saw only some of the step's passes. Call optimizer.synchronize() on every rank before the edit.",
            stacklevel=2,
        )
    else:
        for state in changed:
            state.note_discard()


def _has_nonzero(gradients: Iterable[torch.Tensor | None]) -> bool:
    return any((each.coalesce().values() if each.is_sparse else each).any() for each in gradients if each is not None)


def _warn_if_summed(state: ParameterState) -> None:
    if state.owner.options.op == ReduceOp.Sum and state.is_fresh():
        warnings.warn(
            f"The ranks changed the gradient of {state.name!r} in different ways after it was summed, and their "
            "own parts cannot be told from the sum. Add such terms to the loss, or use op=hvd.Average.",
            stacklevel=2,
        )
