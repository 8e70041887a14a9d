"""Copying a model, an optimizer or any object between ranks."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cloudpickle
import torch

from horovod._control import grouped
from horovod._core import (
    Agreement,
    Broadcast,
    OwnGpuUnpickler,
    ProcessSet,
    elastic,
    engine_of,
    global_process_set,
    hash_repr,
    hash_tensor,
    objects,
    own_gpu,
    root_in,
    session,
    usable,
)
from horovod._errors import ArgumentError, MismatchError
from horovod.torch._optimizer import (
    add_placeholders,
    complete_state_dict,
    inner_optimizers,
    load_exactly,
    parameters_of,
    precision_of,
    scaler_of,
)
from horovod.torch._sharding import shards_of

__all__ = ["allgather_object", "broadcast_object", "broadcast_optimizer_state", "broadcast_parameters"]


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the root's `obj`, which must be picklable, on every rank."""
    return objects.broadcast_object(obj, root_rank, name, process_set)


def allgather_object(obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set) -> list[Any]:
    """Return every rank's `obj`, which must be picklable, in rank order."""
    return objects.allgather_object(obj, name, process_set)


def broadcast_parameters(
    params: Mapping[str, torch.Tensor] | Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite a model's state_dict(), named_parameters() or parameters() with the root's.

    If the models differ, every rank raises a MismatchError that names the tensor. An elastic job skips this on a
    worker that has not yet joined and in a reset callback, since hvd.elastic.run is about to sync the state.
    """
    if isinstance(params, torch.Tensor) or not isinstance(params, Iterable):
        raise ArgumentError(
            f"broadcast_parameters needs model.state_dict() or a list of tensors, not a {type(params).__name__}."
        )
    items = params.items() if isinstance(params, Mapping) else params
    named = [
        (str(item[0]), item[1]) if isinstance(item, tuple) else (f"{at:06}", item) for at, item in enumerate(items)
    ]
    named.sort(key=lambda pair: pair[0])
    tensors = [usable(tensor, f"broadcast_parameters, at {name!r},") for name, tensor in named]
    if not elastic.is_awaiting_sync():
        _broadcast_all(tensors, [name for name, _ in named], "parameters", root_rank, process_set)


def _broadcast_all(
    tensors: Sequence[torch.Tensor], labels: Sequence[str], name: str, root_rank: int, process_set: ProcessSet
) -> None:
    engine = engine_of(process_set)
    root = root_in(engine, root_rank)
    for there in grouped((tensor.device, at) for at, tensor in enumerate(tensors)).values():
        some_tensors, their_labels = [tensors[at] for at in there], [labels[at] for at in there]
        engine.run(Broadcast(engine.communicator, some_tensors, name, root, True, their_labels))


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Copy the root's optimizer state and settings to every rank. It takes no step, and ignores `model`.

    That includes the optimizers that it wraps, and the loss scale of amp or of a GradScaler that has stepped it.
    The state belongs to the root's weights, so a DistributedOptimizer's parameters are copied too if they differ.
    If its groups list the same names in another order than the root's, they are put into the root's order.
    An elastic job skips the copy where it skips broadcast_parameters().
    """
    if not hasattr(optimizer, "param_groups"):
        raise ArgumentError(f"broadcast_optimizer_state needs the optimizer itself, not a {type(optimizer).__name__}.")
    if not elastic.is_awaiting_sync():
        _copy_optimizer_state(optimizer, root_rank, process_set)
        _copy_parameters_that_must_be_equal(optimizer, root_rank, process_set)
    has_state = any(getattr(layer, "state", None) for layer in (optimizer, *inner_optimizers(optimizer)))
    if not has_state and ((shards := shards_of(optimizer)) is None or not shards.assignment):
        add_placeholders(optimizer)


def _copy_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int, process_set: ProcessSet) -> None:
    engine = engine_of(process_set)
    is_root = root_in(engine, root_rank)[1] == engine.communicator.rank
    facts = {
        "the number of parameters in each group": _group_sizes(optimizer),
        "the same in the optimizers inside it": ", ".join(map(_group_sizes, inner_optimizers(optimizer))) or "none",
    }
    engine.run(Agreement("broadcast_optimizer_state", facts))
    _take_roots_order(optimizer, root_rank, process_set)
    _copy_loss_scales(optimizer, is_root, root_rank, process_set)

    # Sharded state is copied only if the root has all of it. Otherwise each share stays where it is.
    shards = shards_of(optimizer)
    if shards is not None and not broadcast_object(shards.is_whole(), root_rank, "optimizer.is_whole", process_set):
        settings = _broadcast_state(shards.settings() if is_root else None, optimizer, root_rank, process_set)
        if not is_root:
            shards.load_settings(settings)
        return
    state = _broadcast_state(complete_state_dict(optimizer) if is_root else None, optimizer, root_rank, process_set)
    if not is_root:
        load_exactly(optimizer, state)
    if shards is not None:
        shards.is_newly_loaded = False
        if state["state"]:
            shards.partition()


def _take_roots_order(optimizer: Any, root_rank: int, process_set: ProcessSet) -> None:
    """A state_dict() pairs parameters by position, so ranks that list the same names in another order are sorted."""
    names = stepper.names if (stepper := vars(optimizer).get("_stepper")) else {}
    own = [[names.get(parameter, "") for parameter in group["params"]] for group in optimizer.param_groups]
    listings = sorted(itertools.chain(*own)), list(map(sorted, own)), own
    everyone = allgather_object(list(map(hash_repr, listings)), "optimizer.order", process_set)
    has_same_names, has_same_groups, has_same_order = (len(set(hashes)) == 1 for hashes in zip(*everyone, strict=True))
    if has_same_order or not has_same_names:  # Other names, as of an optimizer that is not yet wrapped, say nothing.
        return
    if not has_same_groups:
        raise MismatchError("The ranks' optimizers divide their parameters into different groups. Build them alike.")
    roots = broadcast_object(own, root_rank, "optimizer.names", process_set)
    place = {name: at for at, name in enumerate(itertools.chain(*roots))}
    for layer in (optimizer, *inner_optimizers(optimizer)):
        for group in layer.param_groups:
            group["params"].sort(key=lambda parameter: place.get(names.get(parameter, ""), 0))
    if stepper:
        stepper.adopt(optimizer)


def _copy_parameters_that_must_be_equal(optimizer: Any, root_rank: int, process_set: ProcessSet) -> None:
    """Without the checks, or in another process set, they may differ on purpose."""
    stepper, named = vars(optimizer).get("_stepper"), {}
    if stepper and stepper.process_set is process_set and session.current().settings.has_checks:
        trained = [state for state in stepper.tracked.states if state.is_trained()]
        plain = [state for state in trained if type(state.parameter()) is torch.nn.Parameter]
        named = {state.name: state.parameter().detach() for state in plain if state.parameter().layout is torch.strided}
    # A GPU sends its parameters in less time than it would take to hash them.
    forms = {name: (tensor.shape, tensor.dtype, tensor.is_meta) for name, tensor in named.items()}
    digests = [hash_tensor(tensor) if tensor.is_cpu else None for tensor in named.values()]
    everyone = allgather_object((hash_repr(forms), hash_repr(digests)), "optimizer.parameters", process_set)
    are_alike_in_form = len({form for form, _ in everyone}) == 1 and not any(meta for _, _, meta in forms.values())
    if are_alike_in_form and (None in digests or len(set(everyone)) > 1):
        _broadcast_all(list(named.values()), list(named), "parameters", root_rank, process_set)


def _group_sizes(optimizer: torch.optim.Optimizer) -> str:
    return str([len(group["params"]) for group in optimizer.param_groups])


def _copy_loss_scales(optimizer: Any, is_root: bool, root_rank: int, process_set: ProcessSet) -> None:
    """A rank that has waited in join() has missed the changes of scale."""
    precision = precision_of(optimizer)
    amp_scalers = precision.scalers if precision else []
    scaler = scaler_of(optimizer)
    own = [(scaler.scale, scaler.unskipped) for scaler in amp_scalers], scaler and scaler.state_dict()
    amp_scales, scaler_state = broadcast_object(own, root_rank, "optimizer.loss_scales", process_set)
    if is_root:
        return
    for amp_scaler, (scale, unskipped) in zip(amp_scalers, amp_scales, strict=False):
        amp_scaler.scale, amp_scaler.unskipped = scale, unskipped
    if scaler and scaler_state:
        scaler.load_state_dict(scaler_state)


def _broadcast_state(state: Any, optimizer: torch.optim.Optimizer, root_rank: int, process_set: ProcessSet) -> Any:
    """`state` is None on all ranks but the root."""
    is_root, parameters = state is not None, parameters_of(optimizer)
    outline, tensors = _take_apart(state) if is_root else (b"", [])
    forms = [(tensor.shape, tensor.dtype, not tensor.is_cpu) for tensor in tensors]
    outline, forms = broadcast_object((outline, forms), root_rank, "optimizer.outline", process_set)
    if not is_root:
        gpu = next((parameter.device for parameter in parameters if not parameter.is_cpu), None)
        if gpu is None and any(is_on_gpu for _, _, is_on_gpu in forms):
            gpu = own_gpu()
        tensors = [
            torch.empty(shape, dtype=dtype, device=gpu if is_on_gpu else "cpu") for shape, dtype, is_on_gpu in forms
        ]
    elif len({tensor.device for tensor in tensors if not tensor.is_cpu}) > 1:
        gpu = next(tensor.device for tensor in tensors if not tensor.is_cpu)
        tensors = [tensor.to(gpu) if not tensor.is_cpu else tensor for tensor in tensors]
    _broadcast_all(tensors, [f"state {at}" for at in range(len(tensors))], "optimizer.state", root_rank, process_set)
    return state if is_root else _put_together(outline, tensors)


def _take_apart(state: Any) -> tuple[bytes, list[torch.Tensor]]:
    """Return a pickle of `state` without its dense tensors, and those tensors, which are faster to broadcast apart."""
    tensors: list[torch.Tensor] = []
    found: dict[int, tuple[int, torch.Tensor]] = {}  # by id(); keeping each tensor keeps its id() from being reused

    class Outliner(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if type(value) is not torch.Tensor or value.layout is not torch.strided:
                return None
            if id(value) not in found:  # A tensor that stands in two places must arrive as one.
                found[id(value)] = len(tensors), value
                tensors.append(value.detach().contiguous())
            return found[id(value)][0]

    Outliner(stream := io.BytesIO()).dump(state)
    return stream.getvalue(), tensors


def _put_together(outline: bytes, tensors: list[torch.Tensor]) -> Any:
    class Filler(OwnGpuUnpickler):
        def persistent_load(self, position: int) -> torch.Tensor:
            return tensors[position]

    return Filler(io.BytesIO(outline)).load()
