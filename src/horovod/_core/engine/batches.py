"""Grouping the operations that one cycle has matched, so that small ones share a transfer.

[Note: Batches]
Which operations are matched in the same cycle depends on timing. An operation therefore joins a batch only if its
result has the same bits in any batch as it has alone. It says so by setting `batch`, which must follow from its spec,
so that all ranks form the same batches. An operation that some rank shadows runs alone, because that rank does not
hold it.
"""

from __future__ import annotations

from collections.abc import Iterable

from horovod._core.engine.operation import Operation


def batches_of(operations: Iterable[Operation]) -> Iterable[list[Operation]]:
    """Group operations by their `batch`, in the order of each group's first member. One with no `batch` is alone."""
    groups: dict[object, list[Operation]] = {}
    for operation in operations:
        if (label := operation.batch or operation) in groups:
            groups[label].append(operation)
        else:
            groups[label] = [operation]
    return groups.values()
