"""`--detect-nan`, which refuses a step whose gradients are not finite, and names the rank on which that began."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._control import name_ranks
from horovod._core import SUM, Allreduce, ProcessSet, engine_if_member, is_capturing, session, uncompiled
from horovod._torch_private import uncoalesced_values
from horovod.torch._gradients import ParameterState, TrackedOptimizer
from horovod.torch._optimizer.arguments import parameters_of


class NanDetector:
    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set
        self.tracked: TrackedOptimizer | None = None  # It stays None for an optimizer that steps with local gradients.
        # The time of the reduction to which this rank first brought a NaN or an infinity, by parameter number.
        self._non_finite_since: dict[int, int] = {}

    def before_reduction(self, states: Sequence[ParameterState], time: int) -> None:
        """Note which of this rank's local gradients are not finite."""
        for state in () if is_capturing() else states:
            if _is_finite(state.gradient()):
                self._non_finite_since.pop(state.number, None)
            else:
                self._non_finite_since.setdefault(state.number, time)

    def guard(self, optimizer: Any, names: dict[Any, str], step: Callable[..., Any], number: int) -> Callable[..., Any]:
        """Wrap the optimizer's own step, which a loss scaler does not call after an overflow."""
        # The names are looked up now, because amp swaps master weights in for the step.
        labels = [names.get(each, f"parameter {at}") for at, each in enumerate(parameters_of(optimizer))]

        def checked(closure: Callable[[], Any]) -> Callable[[], Any]:
            def run() -> Any:
                loss = closure()
                self._refuse_nan(optimizer, labels, number)
                return loss

            return run

        def checked_step(*args: Any, **kwargs: Any) -> Any:
            if args and callable(args[0]):
                args = checked(args[0]), *args[1:]
            elif callable(kwargs.get("closure")):
                kwargs["closure"] = checked(kwargs["closure"])
            else:
                self._refuse_nan(optimizer, labels, number)
            return step(*args, **kwargs)

        return checked_step

    @uncompiled
    def _refuse_nan(self, optimizer: Any, labels: list[str], step_number: int) -> None:
        culprits, self._non_finite_since = self._non_finite_since, {}
        # GradScaler gives a fused optimizer `found_inf`, and leaves it to skip the step by itself.
        if is_capturing() or getattr(optimizer, "found_inf", None) is not None:
            return
        gradients = zip(labels, (each.grad for each in parameters_of(optimizer)), strict=False)
        if (label := next((label for label, gradient in gradients if not _is_finite(gradient)), None)) is None:
            return
        engine, ranks, cause = engine_if_member(self._process_set), [session.current().placement.rank], ""
        if engine is not None and len(engine.ranks) > 1 and self.tracked is not None:
            # The reduced gradients are the same everywhere, so every rank has come here and can say what it sent.
            table = torch.zeros(len(engine.ranks), 2, dtype=torch.int64, device="cpu")
            if culprits:
                time, number = min((time, number) for number, time in culprits.items())
                table[engine.communicator.rank, 0], table[engine.communicator.rank, 1] = time + 1, number
            engine.run(Allreduce(engine.communicator, [table], "optimizer.detect_nan", SUM, in_place=True))
            firsts = {rank: tuple(row) for rank, row in zip(engine.ranks, table.tolist(), strict=True) if row[0]}
            if firsts:
                first = min(firsts.values())
                ranks = [rank for rank, row in firsts.items() if row == first]
                label = next((each.name for each in self.tracked.states if each.number == first[1]), label)
            else:
                ranks = list(engine.ranks)
                cause = " Each rank's own was finite, so look at the compression and at edits after backward()."
        raise FloatingPointError(
            f"--detect-nan: in step {step_number}, the gradient of {label!r} is NaN or infinite on "
            f"{name_ranks(ranks)}.{cause} Steps count from 1, and this one has not changed the weights. "
            "torch.autograd.set_detect_anomaly(True) names the operation that made a NaN."
        )


def values_of(gradient: torch.Tensor) -> torch.Tensor:
    return uncoalesced_values(gradient.detach()) if gradient.is_sparse else gradient.detach()


def _is_finite(gradient: torch.Tensor | None) -> bool:
    return gradient is None or bool(values_of(gradient).isfinite().all())
