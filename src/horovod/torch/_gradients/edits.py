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
from collections.abc import Collection, Sequence
from typing import NoReturn

from horovod._control import JOIN, name_ranks
from horovod._core import Communicator, ReduceOp, is_capturing, user_line
from horovod._errors import MismatchError
from horovod.torch._gradients.checksums import checksum
from horovod.torch._gradients.early_edits import has_nonzero
from horovod.torch._gradients.metadata import SyncMetadata
from horovod.torch._gradients.state import REDUCED, ParameterState, TrackedOptimizer


@dataclasses.dataclass
class Repairs:
    """What makes the ranks' gradients alike again, by parameter number."""

    assigned: list[int] = dataclasses.field(default_factory=list)  # these count as local, and are reduced
    weights: dict[int, float] = dataclasses.field(default_factory=dict)  # this rank's weight in a sum over the ranks


def diverged(active: Sequence[SyncMetadata]) -> dict[int, bool]:
    """The reduced gradients on which the ranks no longer agree, and for each whether some rank replaced it."""
    first = active[0]
    if all(peer.kept == first.kept and peer.edited == first.edited for peer in active):
        return {}
    views = [dict.fromkeys(peer.kept, (None, False)) | {n: metadata for n, *metadata in peer.edited} for peer in active]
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
        self._active = {at: peer for at, peer in enumerate(everyone) if peer.rule != JOIN}
        self.diverged = diverged(list(self._active.values()))

    def refuse_early_edits(self) -> None:
        """See [Note: Early edits]. Clipping after edits that differ between ranks has also seen only one rank's."""
        refusals = {at: peer.refusal for at, peer in self._active.items() if peer.refusal}
        clipped = [n for peer in self._active.values() for n in peer.clipped_after_edit if n in self.diverged]
        if refusals:
            first = next(iter(refusals.values()))
            ranks = [self._ranks[at] for at, refusal in refusals.items() if refusal == first]
            subject = f"each of {name_ranks(ranks)}" if len(ranks) > 1 else name_ranks(ranks)
            raise MismatchError(f"No step was taken, because {subject} {first}")
        if unrepaired := [number for number in clipped if number not in self._leaders]:
            raise MismatchError(
                f"No step was taken, because the ranks changed the gradient of {self._states[unrepaired[0]].name!r} in "
                "different ways, and then each clipped its own. Call optimizer.synchronize() on every rank before the "
                "clipping, which averages the changes."
            )

    def refuse_edited_sums(self) -> None:
        """Unequal edits of an average can be averaged again. In a sum, the ranks' own parts are lost."""
        numbers = [n for n in self.diverged if n not in self._leaders and n not in self._local]
        summed = [self._states[n] for n in numbers if self._states[n].optimizer.options.op == ReduceOp.Sum]
        name = self._sum_edited_differently_between_passes()
        if summed and not name:
            is_active = self._communicator.rank in self._active
            own = next((state.name for state in summed if is_active and state.is_fresh()), None)
            name = next(filter(None, self._communicator.allgather_object(own)), None)
        if name:
            raise MismatchError(
                f"No step was taken, because the ranks changed the gradient of {name!r} in different ways after it was "
                "summed, and their own parts cannot be told from the sum. Add such terms to the loss, or use "
                "op=hvd.Average."
            )

    def _sum_edited_differently_between_passes(self) -> str | None:
        first: dict[tuple[int, int], int] = {}
        for peer in self._active.values():
            for (number, time), mark in peer.edited_sums:
                if first.setdefault((number, time), mark) != mark:
                    return self._states[number].name
        return None

    def refuse_discards(self, optimizer: TrackedOptimizer | None) -> None:
        """See [Note: Discarded passes]. `optimizer` is None on a rank that has joined."""
        if len({peer.discarded for peer in self._active.values()}) > 1:
            times = {at: dict(peer.discarded) for at, peer in self._active.items()}
            edited = {at: {number for number, _, _ in peer.edited} for at, peer in self._active.items()}
            for number in sorted({number for time in times.values() for number in time}):
                latest = max(time.get(number, 0) for time in times.values())
                discarders = [at for at in times if times[at].get(number) == latest]
                # A rank that has not added to a gradient since sees its own change as an edit.
                editors = [at for at in times if number in self._local and number in edited[at]]
                self._refuse_unless_harmless(number, {*discarders, *editors}, optimizer)
        if self.diverged:
            self._refuse_zeroing(optimizer)

    def _refuse_zeroing(self, optimizer: TrackedOptimizer | None) -> None:
        """model.zero_grad(set_to_none=False) looks like any other edit, until the values are read."""
        edited = [number for number, _, _ in self._everyone[self._communicator.rank].edited if number in self.diverged]
        gradients = [self._states[number].gradient() for number in edited if self._states[number].is_fresh()]
        has_zeroed = any(gradient is not None for gradient in gradients) and not has_nonzero(gradients)
        if optimizer is not None and has_zeroed:
            optimizer.discard_lines = optimizer.backward_line, user_line()
        numbers = self._communicator.allgather_object(edited[0] if has_zeroed else None)
        if zeroers := {at for at, number in enumerate(numbers) if number is not None}:
            self._refuse_unless_harmless(numbers[min(zeroers)], zeroers, optimizer)

    def _refuse_unless_harmless(self, number: int, discarders: set[int], optimizer: TrackedOptimizer | None) -> None:
        keepers = [at for at in self._active if at not in discarders]
        # Ranks that made no pass, and received the gradient inside step(), take the leader's final one in any case.
        follow_a_discarder = self._leaders.get(number) in discarders and number not in self._local
        if keepers and not (follow_a_discarder and not any(self._active[at].has_made_a_pass for at in keepers)):
            self._refuse(number, discarders, keepers, optimizer)

    def _refuse(
        self, number: int, discarders: set[int], keepers: list[int], optimizer: TrackedOptimizer | None
    ) -> NoReturn:
        if optimizer is not None:  # a script that goes on starts afresh
            optimizer.cleared_at = optimizer.reduced_at
        made_at, found_at = self._communicator.allgather_object(optimizer and optimizer.discard_lines)[min(discarders)]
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
        held = [set(peer.kept) for peer in self._everyone]
        for number in dict.fromkeys(n for peer in self._everyone for n in peer.kept if n not in self._local):
            state, leader = self._states[number], self._leaders.pop(number, None)
            if leader is not None and number in held[leader]:
                repairs.weights[number] = float(leader == own)
            elif leader is not None and leader in self._active:
                if own in self._active:
                    state.parameter().grad = None
            elif number in self.diverged:
                if self.diverged[number]:
                    state.treat_as_own()
                    repairs.assigned.append(number)
                else:
                    repairs.weights[number] = 1 / len(self._active)
        return repairs


def record_edited_sum(state: ParameterState) -> None:
    """Autograd is about to add to this gradient, and the next reduction would hide edits that differ between ranks."""
    is_result = state.optimizer.options.op == ReduceOp.Sum and state.status is REDUCED and state.is_fresh()
    if is_result and not state.holds_result() and (gradient := state.gradient()) is not None and not is_capturing():
        state.optimizer.edited_sums[state.number, state.reduced_at] = checksum(gradient.detach())


def note_changes_before_shadowing(changed: Sequence[ParameterState]) -> None:
    """This rank changed these results, and takes part in a further pass of other ranks without making one itself.

    Autograd has added nothing here, so the values show whether they were cleared, or only edited, as by clipping.
    """
    edited = [state for state in changed if state.gradient() is not None and state.gradient() is state.reduced()]
    if len(edited) == len(changed) and has_nonzero([state.gradient() for state in edited]):
        changed[0].note_early_edit()
    else:
        for state in changed:
            state.note_discard()
