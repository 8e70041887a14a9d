"""What a checkpoint keeps of each rank's own replica, beyond the state that all ranks share.

Buffers follow each rank's own rows. Under local SGD and Adasum the optimizer's state does too, and under local SGD so
do the weights between two averages. A job has the bits of one that never stopped only if each rank gets these back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from horovod.torch._optimizer import LocalSgdStepper, has_local_state
from horovod.torch.elastic._handlers import (
    CollectionHandler,
    ModelStateHandler,
    OptimizerStateHandler,
    ParameterHandler,
    PerRankHandler,
    StateDictHandler,
    has_own_save,
)
from horovod.torch.elastic._snapshots import snapshot


def flattened(handlers: Mapping[str, Any], values: Mapping[str, Any] | None = None) -> Iterator[tuple[str, Any, Any]]:
    """Yield each of Roundel's own handlers, with its name and its entry in `values`. A member's name has a slash."""
    for name, handler in handlers.items():
        value = None if values is None else values.get(name)
        if isinstance(handler, CollectionHandler):
            members = {f"{name}/{at}": member for at, member in enumerate(handler.members)}
            yield from flattened(members, None if value is None else dict(zip(members, value, strict=True)))
        elif isinstance(handler, StateDictHandler) and not has_own_save(handler):
            yield name, handler, value


def weights_of(handlers: Mapping[str, Any], values: Mapping[str, Any] | None) -> dict[str, torch.Tensor]:
    weights = {}
    for name, handler, value in flattened(handlers, values):
        if isinstance(handler, ParameterHandler):
            weights[name] = handler.value if values is None else value
        elif isinstance(handler.value, torch.nn.Module):
            live = dict(handler.value.named_parameters())
            found = live if values is None else {key: item for key, item in (value or {}).items() if key in live}
            weights |= {f"{name}/{key}": item for key, item in found.items()}
    return {name: weight for name, weight in weights.items() if type(weight) in (torch.Tensor, torch.nn.Parameter)}


def committed_replica(handlers: Mapping[str, Any], is_first_rank: bool) -> dict[str, Any]:
    shared = [(name, handler) for name, handler, _ in flattened(handlers) if not isinstance(handler, PerRankHandler)]
    steppers = [
        vars(handler.value).get("_stepper") for _, handler in shared if isinstance(handler, OptimizerStateHandler)
    ]
    has_own_weights = any(isinstance(stepper, LocalSgdStepper) for stepper in steppers)
    replica: dict[str, Any] = {}
    for name, handler in shared:
        if isinstance(handler, ModelStateHandler):
            parameters = {key for key, _ in handler.value.named_parameters(remove_duplicate=False)}
            own = {key: item for key, item in handler._saved.items() if has_own_weights or key not in parameters}
            replica[name] = {"state": {} if is_first_rank else own, "buffers": handler._saved_buffers}
        elif isinstance(handler, OptimizerStateHandler) and has_local_state(handler.value):
            replica[name] = {"state": None if is_first_rank else handler._saved[0], "steps": handler._saved_steps}
        elif isinstance(handler, OptimizerStateHandler) and handler._saved_remainders:
            replica[name] = {"remainders": handler._saved_remainders}
        elif isinstance(handler, ParameterHandler) and has_own_weights and not is_first_rank:
            replica[name] = handler._saved
    return replica


def load_replica(handlers: Mapping[str, Any], replica: Mapping[str, Any], is_shared: bool) -> None:
    """`is_shared` takes only what a sync then sends to all ranks: the buffers that are in no state_dict()."""
    for name, handler, _ in flattened(handlers):
        saved = replica.get(name)
        if saved is None:
            continue
        if isinstance(handler, ModelStateHandler):
            if saved["state"]:
                state = handler._read()
                state.update(snapshot(saved["state"]))
                handler._load(state)
            handler._load_buffers(saved["buffers"])
        elif is_shared:
            continue
        elif isinstance(handler, OptimizerStateHandler) and "remainders" in saved:
            handler._load_remainders(saved["remainders"])
        elif isinstance(handler, OptimizerStateHandler) and has_local_state(handler.value):
            if saved["state"] is not None:
                # The options have come from rank 0, and may be newer than the checkpoint's.
                options = {"param_groups": handler.value.state_dict()["param_groups"]}
                handler._load(snapshot((saved["state"] | options, handler._scales(), None)))
            if isinstance(handler.value._stepper, LocalSgdStepper):
                handler.value._stepper.resume_period(saved["steps"])
        elif isinstance(handler, ParameterHandler):
            handler._load(saved)
