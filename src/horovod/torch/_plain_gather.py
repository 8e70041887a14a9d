"""Gathering plain data over a group of torch.distributed, whose own all_gather_object() loads unchecked pickles."""

from __future__ import annotations

import json
from typing import Any

import torch
import torch.distributed as dist


def allgather_json(value: Any, group: Any = None) -> list[Any]:
    """Return every rank's value, as JSON gives it back. A group without the CPU uses its current device."""
    devices = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    device, size = "cpu" if "cpu" in devices else devices[0], dist.get_world_size(group)
    text = json.dumps(value).encode()
    dist.all_reduce(longest := torch.tensor([len(text)], device=device), dist.ReduceOp.MAX, group)
    own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
    parts = [torch.empty_like(own) for _ in range(size)]
    dist.all_gather(parts, own, group)
    return [json.loads(bytes(part.tolist())) for part in parts]
