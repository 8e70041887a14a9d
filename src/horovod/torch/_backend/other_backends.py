"""Creating the back ends of PyTorch's own that serve a group's other devices."""

from __future__ import annotations

import math
from typing import Any

import torch.distributed as dist

from horovod import _torch_private
from horovod._core import ACCELERATOR, NO_TIMEOUT, Group, accelerator, create_process_group, nccl_settings
from horovod._errors import ArgumentError

NAME = "roundel"


def create_other_backends(group: Group, request: _torch_private.GroupRequest, options: Any, pg_options: Any) -> None:
    """Give `request.plain_group` a back end for each device that Roundel does not serve. All members call this.

    `options` are those that PyTorch passes to a back end's creator, and `pg_options` are the user's.
    """
    has_nccl = dist.is_nccl_available() and accelerator.is_available()
    # A member without a GPU takes part too, since the others cannot know that it has none.
    nccl_settings.allow_sharing_if_gpus_are_short(group.rendezvous("/gpus"), has_nccl)
    timeout = options.timeout if group.timeout < math.inf else NO_TIMEOUT
    existing = _torch_private.backends_of(request.plain_group)  # PyTorch has made those listed before Roundel.
    for device, name in request.backend_names.items():
        if device in existing or (name == NAME and not (device == ACCELERATOR and has_nccl)):
            continue
        # The store may still hold the keys of a destroyed group of this name, which the group's own key keeps apart.
        store = dist.PrefixStore(f"{group.key}/{device}/", options.store)
        if name in (NAME, "nccl"):
            chosen, is_elastic = _nccl_options(request, options, pg_options), group.context.membership.is_elastic
            backend = create_process_group(store, options.group_rank, options.group_size, chosen, timeout, is_elastic)
        elif name == "gloo":
            backend = dist.ProcessGroupGloo(store, options.group_rank, options.group_size, timeout)
        else:
            raise ArgumentError(f'List "{device}:{name}" before "{NAME}" in the name of the back end.')
        _torch_private.add_backend(request.plain_group, device, backend)


def _nccl_options(request: _torch_private.GroupRequest, options: Any, pg_options: Any) -> Any:
    if not dist.is_nccl_available():
        raise ArgumentError('This PyTorch has no NCCL. Install a CUDA build, or ask for "cpu:roundel,cuda:gloo".')
    kind = getattr(dist, "ProcessGroupNCCL").Options  # noqa: B009
    if pg_options is not None and not isinstance(pg_options, kind):
        raise ArgumentError(f"pg_options must be a ProcessGroupNCCL.Options, not a {type(pg_options).__name__}.")
    chosen = pg_options or kind()
    chosen.global_ranks_in_group, chosen.group_name = options.global_ranks_in_group, options.group_id
    if request.split_from is not None:  # The ranks outside this group are in their part of the split already.
        chosen.split_from = request.split_from
        chosen.split_color = _torch_private.split_color_of(options.global_ranks_in_group)
    return chosen
