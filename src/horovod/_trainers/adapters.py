"""The weights of a model with PEFT adapters, whose frozen base is too large for every checkpoint.

PEFT saves only its adapters, though a script may train other weights beside them, and the Trainer cannot load what
`model.add_adapter()` made. So a checkpoint has a file of all that is trained, and a resume reads only that. The script
makes the frozen weights again, and a sample of each shows whether they are the same.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from horovod._trainers.values import as_bytes, is_plain, spread_over

_FILE = "trained_weights.pt"
_SAMPLED = 61  # A prime, so that the elements are not all in one column.


def save(folder: Path, model: nn.Module, optimizer: Any) -> None:
    weights = dict(model.named_parameters())
    trained = {name: each.detach() for name, each in weights.items() if each.requires_grad or each in optimizer.state}
    samples = {name: _sample(each) for name, each in weights.items() if name not in trained and is_plain(each)}
    torch.save({"trained": trained, "buffers": dict(model.named_buffers()), "samples": samples}, folder / _FILE)


def is_in(folder: Path) -> bool:
    return (folder / _FILE).exists()


@torch.no_grad()
def load(folder: Path, model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the samples, for `changed`."""
    saved = torch.load(folder / _FILE, map_location="cpu", weights_only=True)
    for name, weight in saved["trained"].items():
        model.get_parameter(name).copy_(weight)
    for name, buffer in model.named_buffers():
        if name in saved["buffers"] and saved["buffers"][name].shape == buffer.shape:
            buffer.copy_(saved["buffers"][name])
    return dict(saved["samples"])


def changed(model: nn.Module, samples: dict[str, torch.Tensor]) -> list[str]:
    """The names of the frozen weights that are not those of the checkpoint."""
    weights = model.named_parameters()
    return [name for name, each in weights if name in samples and not torch.equal(_sample(each), samples[name])]


def _sample(weight: torch.Tensor) -> torch.Tensor:
    return as_bytes(spread_over(weight.detach(), _SAMPLED)).to("cpu", copy=True)
