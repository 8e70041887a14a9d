"""Messages between two ranks, which involve no other. Ranks are those of the job, even in a process set.

Messages with one sender, receiver and tag arrive in the order in which they were sent. A MismatchError is raised on
both ranks if their tensors differ in shape or dtype. None of these calls is differentiable.
"""

from __future__ import annotations

from torch import Tensor

from horovod._core import ProcessSet, engine_of, global_process_set, index_in
from horovod.torch._ops.handles import Handle, start, synchronize


def send(tensor: Tensor, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set) -> None:
    """Send `tensor` to rank `dst`, and wait until that rank has received it.

    Only the two ranks take part. They connect at their first message, and on GPUs each direction between them has its
    own communicator and stream.
    """
    group = engine_of(process_set)
    pair, operation = group.point_to_point.prepare(tensor, index_in(group, dst, "dst"), tag, is_send=True)
    pair.run(operation)


def send_async(tensor: Tensor, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set) -> Handle:
    """Start a send(). Leave `tensor` unchanged until the handle is done."""
    group = engine_of(process_set)
    return start(*group.point_to_point.prepare(tensor, index_in(group, dst, "dst"), tag, is_send=True), lambda _: None)


def recv(tensor: Tensor, src: int | None = None, tag: int = 0, process_set: ProcessSet = global_process_set) -> int:
    """Fill `tensor` with a message from rank `src`, or from any rank. Returns the sender's rank."""
    if src is None:
        return int(synchronize(recv_async(tensor, src, tag, process_set)))
    group = engine_of(process_set)
    pair, operation = group.point_to_point.prepare(tensor, index_in(group, src, "src"), tag, is_send=False)
    return group.ranks[pair.run(operation)]


def recv_async(
    tensor: Tensor, src: int | None = None, tag: int = 0, process_set: ProcessSet = global_process_set
) -> Handle:
    """Start a recv(). Its result is the sender's rank."""
    group = engine_of(process_set)
    messages, rank_of = group.point_to_point, group.ranks.__getitem__
    if src is None:
        return Handle(messages, messages.receive_from_any(tensor, tag), rank_of)
    return start(*messages.prepare(tensor, index_in(group, src, "src"), tag, is_send=False), rank_of)
