"""Finding the parameters that lie in the same memory, as tied weights do after load_state_dict(assign=True)."""

from __future__ import annotations

from collections.abc import Mapping

import torch


class SharedMemoryFinder:
    """It is asked at every step, so it searches again only when a parameter has moved."""

    def __init__(self) -> None:
        self._addresses: dict[str, int] = {}
        self._leaders: dict[str, str] = {}

    def leaders(self, parameters: Mapping[str, torch.Tensor]) -> dict[str, str]:
        """For each parameter that overlaps another, the first name of all that overlap, directly or through others."""
        addresses = {
            name: parameter.data_ptr() for name, parameter in parameters.items() if parameter.layout is torch.strided
        }
        if addresses != self._addresses:
            self._addresses = addresses
            self._leaders = _leaders({name: parameters[name] for name, address in addresses.items() if address})
        return self._leaders


def _leaders(parameters: Mapping[str, torch.Tensor]) -> dict[str, str]:
    spans = sorted(
        (str(parameter.device), *_span(parameter), name) for name, parameter in parameters.items() if parameter.numel()
    )
    clusters: list[list[str]] = []
    reached = "", 0  # the device of the last cluster, and the address at which it ends
    for device, start, stop, name in spans:
        if (device, start) >= reached:
            clusters.append([])
        clusters[-1].append(name)
        reached = max(reached, (device, stop))
    return {name: min(cluster) for cluster in clusters if len(cluster) > 1 for name in cluster}


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of the first byte, and the one after the last."""
    last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last_element + 1) * tensor.element_size()
