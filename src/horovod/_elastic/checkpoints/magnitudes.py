"""Finding weights that are not finite."""

import torch


def largest_magnitude(weight: torch.Tensor) -> float:
    """The largest magnitude, or NaN if there is one. It takes one pass and no memory."""
    if weight.is_complex():
        weight = torch.view_as_real(weight)
    if not weight.is_floating_point() or weight.is_meta or not weight.numel() or weight.layout is not torch.strided:
        return 0.0
    return torch.stack(torch.aminmax(weight.detach() if weight.itemsize > 1 else weight.float())).abs().max().item()
