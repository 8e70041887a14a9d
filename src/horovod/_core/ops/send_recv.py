"""Send and receive, which are the two halves of one operation on the engine of a pair of ranks."""

from __future__ import annotations

from typing import Any

from horovod._control import STRICT
from horovod._control.health import POINT_TO_POINT
from horovod._core.ops.base import TensorOperation, form_facts, loose_form_of, sources_of
from horovod._core.transport import Communicator, StreamOrder, flatten, move_one

_INLINE_BYTES = 2**12  # It is fixed, because a pair may not know its control channel yet.
OBJECT_TAG = -(2**31)  # Messages that hold pickles have this tag, so that both ends agree to check them.


class SendRecv(TensorOperation):
    """Its result is the sender's index in the group. The pair's engine names it by its sender, tag and number."""

    kind = "send_recv"
    rule = STRICT
    sender: int  # the sender's index in the group
    root: int  # the sender's index in the pair
    peer_rank: int | None = None  # for messages; None while a receive would take any sender

    def __init__(self, communicator: Communicator, tensor: Any, tag: int, is_send: bool) -> None:
        what = "send" if is_send else "recv"
        self.tag, self.is_send, self.sources = tag, is_send, sources_of([tensor], what, in_place=not is_send)
        source, self.holds_pickles = self.sources[0], tag == OBJECT_TAG
        if not source.is_cpu:
            self.order = StreamOrder.after_current([source.device], self.sources)
        if not is_send:
            self._set_targets(True, what)
        elif source.nbytes <= _INLINE_BYTES and source.is_cpu:
            self.detail = communicator.inline.payload_of(source)
        self.spec = loose_form_of(source)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> int:
        tensor, payload = self.sources[0], details[self.root]
        if tensor.numel() and not (self.is_send and payload is not None):
            transport = self._transport(communicator, [payload, payload])
            if self.is_send:
                transport.broadcast(flatten(tensor), self.root)
            else:
                move_one(lambda _, flat: transport.broadcast(flat, self.root), tensor, tensor)
        return self.sender

    def describe(self) -> str:
        peer = "any rank" if self.peer_rank is None else f"rank {self.peer_rank}"
        return f"{POINT_TO_POINT[not self.is_send]}{peer} with {'objects' if self.holds_pickles else f'tag {self.tag}'}"

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts([spec])
