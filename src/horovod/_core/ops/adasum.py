"""Adasum (Maleki et al., "Scaling Distributed Training with Adaptive Summation") for any number of ranks.

Two vectors combine as (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b, and ranks combine pairwise up a tree. The
result is a weighted sum of the inputs, and the weights follow from their inner products alone.
"""

from __future__ import annotations

import torch

from horovod._core.transport import ReduceOp, Transport, even_shares

_BLOCK = 2**16  # columns widened to double precision at a time


def adasum(transport: Transport, source: torch.Tensor, target: torch.Tensor) -> None:
    counts = even_shares(source.numel(), transport.size)
    columns = source.new_empty(transport.size, counts[transport.rank])
    transport.alltoall(source, columns.view(-1), [counts] * transport.size)

    gram = source.new_zeros(transport.size, transport.size, dtype=torch.float64)
    for block in columns.split(_BLOCK, dim=1):
        wide = block.double()
        gram += wide @ wide.T
    transport.allreduce(gram.view(-1), gram.view(-1), ReduceOp.Sum)

    weights = _weights(gram)
    part = torch.cat([(weights @ block.double()).to(source.dtype) for block in columns.split(_BLOCK, dim=1)])
    transport.allgather(part, target, counts)


def _weights(gram: torch.Tensor) -> torch.Tensor:
    level = list(torch.eye(len(gram), dtype=gram.dtype, device=gram.device))
    while len(level) > 1:
        pairs = [level[at : at + 2] for at in range(0, len(level), 2)]
        level = [pair[0] if len(pair) == 1 else _merge(gram, *pair) for pair in pairs]
    return level[0]


def _merge(gram: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    overlap = first @ gram @ second

    def damped(weights: torch.Tensor) -> torch.Tensor:
        square = weights @ gram @ weights
        return weights * torch.where(square > 0, 1 - overlap / (2 * square), 1.0)

    return damped(first) + damped(second)
