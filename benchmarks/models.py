"""The models whose training step is timed. Each stresses a different cost."""

from collections.abc import Callable

from torch import nn

CLASSES = 10

# A model, and the shape of one rank's batch.
Workload = tuple[nn.Module, tuple[int, ...]]


def _perceptron(width: int, depth: int) -> Workload:
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES)), (32, width)


def deep() -> Workload:
    """402 small tensors, so the cost per tensor decides."""
    return _perceptron(width=64, depth=100)


def wide() -> Workload:
    """101 MB of gradients, so bandwidth decides."""
    return _perceptron(width=2048, depth=6)


def transformer() -> Workload:
    """76 MB in 74 tensors, with much more arithmetic per byte."""
    tokens, width = 32, 512
    layers = [nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True) for _ in range(6)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(tokens * width, CLASSES)), (4, tokens, width)


MODELS: dict[str, Callable[[], Workload]] = {
    "deep": deep,
    "wide": wide,
    "transformer": transformer,
    # Deep's tensors, with ten times their number or their bytes.
    "deep x10 tensors": lambda: _perceptron(width=64, depth=1000),
    "deep x10 bytes": lambda: _perceptron(width=205, depth=100),
}
