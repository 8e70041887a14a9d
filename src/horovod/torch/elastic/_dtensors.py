"""State that is sharded as DTensors, as by FSDP2 or tensor parallelism.

[Note: DTensors in a state]
Each rank commits its own shards, and writes them into its part of a checkpoint with their places in the whole. No rank
ever holds the whole. At a resume every rank maps all parts, and the planner of torch.distributed.checkpoint says which
regions of them it needs, so the number of ranks may have changed. A sync leaves the shards alone.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from horovod._errors import ArgumentError
from horovod._torch_private import leaves_of

_SHARD = "roundel.shard"  # the key of the values, in a dict that stands for one rank's shard


class _OwnDTensor:
    """Stands for a DTensor in a state that is broadcast."""


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Importing it takes a second.
    return module is not None and isinstance(value, module.DTensor)


def dtensors_in(value: Any) -> list[Any]:
    return list(filter(is_dtensor, leaves_of(value))) if "torch.distributed.tensor" in sys.modules else []


def local_values(value: Any) -> Any:
    """The plain tensor of a DTensor or of a stored shard. Anything else is returned as it is."""
    if is_dtensor(value):
        return value.detach().to_local()
    return value[_SHARD] if _is_shard(value) else value


def sync_replicas(tensors: Sequence[Any], name: str) -> None:
    """A collective. Where ranks hold the same shard, as in hybrid sharding, they take the first one's."""
    for tensor in tensors:
        mesh, placements = tensor.device_mesh, tensor.placements
        if mesh.size() != dist.get_world_size() or any(placement.is_partial() for placement in placements):
            raise ArgumentError(
                f"{name} has a DTensor with placements {placements} on {mesh.size()} of the {dist.get_world_size()} "
                "ranks, so a checkpoint cannot tell what its whole is. Use a mesh of all ranks, and no Partial."
            )
        for dim, placement in enumerate(placements):
            if placement.is_replicate() and mesh.size(dim) > 1:
                group = mesh.get_group(dim)
                dist.broadcast(local_values(tensor), dist.get_global_rank(group, 0), group)


def without_dtensors(value: Any) -> Any:
    return _map(lambda leaf, _: _OwnDTensor() if is_dtensor(leaf) else leaf, value, None)


def with_dtensors_of(own: Any, value: Any) -> Any:
    """Put this rank's DTensors into what another rank's without_dtensors() gave."""

    def convert(leaf: Any, found: Any) -> Any:
        if isinstance(leaf, _OwnDTensor) and not is_dtensor(found[0]):
            raise ArgumentError("Rank 0's state has a DTensor that this rank's lacks. Load shards on every rank.")
        return found[0] if isinstance(leaf, _OwnDTensor) else leaf

    return _map(convert, value, [own])


def as_shards(value: Any, with_rest: bool) -> Any:
    """Replace each DTensor with a dict of plain values. Without `with_rest`, every other leaf becomes None."""

    def convert(leaf: Any, _: Any) -> Any:
        if not is_dtensor(leaf):
            return leaf if with_rest else None
        (chunk,) = leaf.__create_chunk_list__()
        # None stands for a dimension of the mesh in which the tensor is replicated.
        dims = [getattr(placement, "dim", None) for placement in leaf.placements]
        return {_SHARD: local_values(leaf), "offsets": list(chunk.offsets), "shape": list(leaf.shape), "dims": dims}

    return _map(convert, value, None)


def from_shards(parts: Sequence[Any], templates: Any) -> Any:
    """Put what as_shards() gave on all ranks together again, for this rank's shards of the present mesh.

    `templates` has the same keys. A stored tensor is sharded like its template, which also serves for all below it.
    """

    def convert(first: Any, found: Any) -> Any:
        template, *others = found
        return _read_own_shard([first, *others], template) if _is_shard(first) else first

    return _map(convert, parts[0], [templates, *parts[1:]])


def _is_shard(value: Any) -> bool:
    return isinstance(value, dict) and _SHARD in value


def _map(convert: Callable[[Any, Any], Any], value: Any, beside: list[Any] | None) -> Any:
    """Convert each leaf, together with what the trees `beside` have in its place."""

    def child(key: Any, item: Any) -> Any:
        return _map(convert, item, beside and [_member(tree, key) for tree in beside])

    if isinstance(value, dict) and not _is_shard(value):
        converted = copy.copy(value)  # This keeps a module's `_metadata`.
        for key, item in value.items():
            converted[key] = child(key, item)
        return converted
    if type(value) in (list, tuple):
        return type(value)(child(*pair) for pair in enumerate(value))
    return convert(value, beside)


def _member(tree: Any, key: Any) -> Any:
    if isinstance(tree, dict):
        return tree.get(key)
    if isinstance(tree, list | tuple):
        return tree[key] if isinstance(key, int) and key < len(tree) else None
    return tree


def _read_own_shard(shards: list[dict[str, Any]], template: Any) -> torch.Tensor:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.metadata import TensorProperties

    target = _allocate(shards[0], template)
    by_offsets = {torch.Size(shard["offsets"]): shard[_SHARD] for shard in shards if shard[_SHARD].numel()}
    chunks = [checkpoint.ChunkStorageMetadata(offsets, values.shape) for offsets, values in by_offsets.items()]
    stored = checkpoint.TensorStorageMetadata(TensorProperties(target.dtype), torch.Size(shards[0]["shape"]), chunks)
    planner = checkpoint.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({"tensor": target}, checkpoint.Metadata({"tensor": stored}))
    for item in planner.create_local_plan().items:
        region = tuple(slice(start, start + n) for start, n in zip(item.storage_offsets, item.lengths, strict=True))
        planner.resolve_tensor(item).copy_(by_offsets[torch.Size(item.storage_index.offset or ())][region])
    return target


def _allocate(shard: dict[str, Any], template: Any) -> torch.Tensor:
    from torch.distributed import tensor as dtensor

    shape, dtype = torch.Size(shard["shape"]), shard[_SHARD].dtype
    if not isinstance(template, torch.Tensor):
        raise ValueError("The checkpoint has a DTensor where the state has no tensor that shows how to shard it.")
    if shape == template.shape:
        return torch.empty_like(template.detach(), dtype=dtype)
    if not is_dtensor(template):
        return torch.empty(shape, dtype=dtype, device=template.device)
    # This is state of another shape than its parameter, such as a factor of Adafactor's.
    mesh = template.device_mesh  # type: ignore[attr-defined]
    dims = shard["dims"] if len(shard["dims"]) == mesh.ndim else [None] * mesh.ndim
    placements = [dtensor.Replicate() if dim is None else dtensor.Shard(dim) for dim in dims]
    return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
