"""What each kind of handler puts into a TorchState's state_dict() and checkpoints, and how it takes that back."""

from __future__ import annotations

import copy
from typing import Any

from horovod._errors import ArgumentError
from horovod.torch._optimizer import complete_state_dict, parameter_keys, parameters_of, without_parameter_state
from horovod.torch._sharding import merge_shards, shards_of
from horovod.torch.elastic._dtensors import as_shards, from_shards
from horovod.torch.elastic._handlers import (
    CollectionHandler,
    OptimizerStateHandler,
    ParameterHandler,
    StateDictHandler,
    has_own_save,
)
from horovod.torch.elastic._per_rank import PerRankHandler
from horovod.torch.elastic._snapshots import snapshot


def _attributes_of(handler: Any) -> dict[str, Any]:
    """A user's own handler is exported as the attributes that its save() sets. It may differ between ranks."""
    return {name: value for name, value in vars(handler).items() if value is not handler.value}


def present_value(handler: Any) -> Any:
    if has_own_save(handler):
        handler = copy.deepcopy(handler, {id(handler.value): handler.value})
        handler.save()
        return _attributes_of(handler)
    if isinstance(handler, CollectionHandler):
        return list(map(present_value, handler.members))
    if isinstance(handler, OptimizerStateHandler):
        return {"optimizer": complete_state_dict(handler.value), "loss_scales": handler._scales()}
    return handler._read()


def committed_value(handler: Any, is_first_rank: bool, with_copies: bool) -> Any:
    """This rank's part of the last commit. It is None for what the first rank's part holds for all."""
    if has_own_save(handler):
        return _attributes_of(handler)
    if isinstance(handler, CollectionHandler):
        return [committed_value(member, is_first_rank, with_copies) for member in handler.members]
    if is_sharded(handler):
        saved = handler._saved
        is_optimizer = isinstance(handler, OptimizerStateHandler)
        return as_shards({"optimizer": saved[0], "loss_scales": saved[1]} if is_optimizer else saved, is_first_rank)
    if isinstance(handler, OptimizerStateHandler):
        saved, scales, version = handler._saved
        shards = shards_of(handler.value)
        if shards is not None and (version is not None or not is_first_rank):
            shard = shards.share_of_commit(saved, version, with_copies)
            return {"optimizer": without_parameter_state(saved), "loss_scales": scales, "share": shard}
        return {"optimizer": saved, "loss_scales": scales} if is_first_rank else None
    return handler._saved if is_first_rank or isinstance(handler, PerRankHandler) else None


def merged_value(handler: Any, parts: list[Any]) -> Any:
    """The value to load on the first rank, from all ranks' parts."""
    if has_own_save(handler):
        return parts[0]
    if isinstance(handler, CollectionHandler):
        return [merged_value(member, list(its)) for member, *its in zip(handler.members, *parts, strict=True)]
    if is_sharded(handler):
        return from_shards(parts, _templates_for_shards(handler))
    if isinstance(handler, OptimizerStateHandler) and "share" in parts[0]:
        settings = parts[0]["optimizer"]
        state = settings["state"] | merge_shards([piece for part in parts for piece in part["share"]])
        return parts[0] | {"optimizer": settings | {"state": state}}
    return parts[0]


def is_of_optimizer(value: Any) -> bool:
    """Whether committed_value() has made this of an optimizer."""
    return isinstance(value, dict) and value.keys() >= {"optimizer", "loss_scales"}


def is_sharded(handler: Any) -> bool:
    """Whether it has DTensors that all ranks hold together. See [Note: DTensors in a state]."""
    is_shared = isinstance(handler, StateDictHandler) and not isinstance(handler, PerRankHandler)
    return is_shared and not has_own_save(handler) and handler.is_sharded


def _templates_for_shards(handler: Any) -> Any:
    if isinstance(handler, OptimizerStateHandler):
        keys = parameter_keys(handler.value.state_dict())
        return {"optimizer": {"state": dict(zip(keys, parameters_of(handler.value), strict=True))}}
    return handler._read()


def load_value(handler: Any, value: Any, is_own_only: bool = False) -> None:
    """`is_own_only` leaves out whatever a sync would replace with the first rank's."""
    if has_own_save(handler):
        vars(handler).update(snapshot(value))
        handler.restore()
    elif isinstance(handler, CollectionHandler):
        for member, its in zip(handler.members, value, strict=True):
            load_value(member, its, is_own_only)
    elif is_own_only and not isinstance(handler, PerRankHandler):
        return
    elif isinstance(handler, OptimizerStateHandler):
        handler._load(snapshot((value["optimizer"], value["loss_scales"], None)))
    elif isinstance(handler, ParameterHandler) and value.shape != handler.value.shape:
        raise ArgumentError(f"A parameter of shape {list(handler.value.shape)} was saved as {list(value.shape)}.")
    else:
        handler._load(snapshot(value))
