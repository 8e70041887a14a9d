"""An agent's end of the connection to its launcher: stdin and stdout."""

from __future__ import annotations

import os
import select
import time
from collections import deque

from horovod.runner._protocol import HEARTBEAT_SECONDS, READ_SIZE, SILENCE_SECONDS, Decoder, Heartbeat, Message, encode


class Uplink:
    """Keeps listening while it waits to write, which tells a slow launcher from a pulled cable."""

    ORDERS, REPORTS = 0, 1

    def __init__(self) -> None:
        self.orders: deque[Message] = deque()
        self.is_up = True
        self.patience: float | None = None  # how long to wait before `keep_alive`; None until the first heartbeat
        self._decoder = Decoder()
        self._heard_at = self._sent_at = time.monotonic()
        for descriptor in (self.ORDERS, self.REPORTS):
            os.set_blocking(descriptor, False)

    def listen(self) -> None:
        """Take in the orders that have come, and give up on a launcher that is gone or silent."""
        try:
            data = os.read(self.ORDERS, READ_SIZE)
        except BlockingIOError:
            if self.patience and time.monotonic() - self._heard_at > SILENCE_SECONDS:
                self.is_up = False
            return
        except ConnectionError:
            data = b""
        self._heard_at = time.monotonic()
        self.is_up &= bool(data)
        for order in self._decoder.feed(data):
            if isinstance(order, Heartbeat):
                self.patience = HEARTBEAT_SECONDS / 2
            else:
                self.orders.append(order)

    def keep_alive(self) -> None:
        if self.patience:
            self.listen()
            if time.monotonic() - self._sent_at > HEARTBEAT_SECONDS:
                self.send(Heartbeat())

    def send(self, message: Message) -> None:
        unsent = memoryview(encode(message))
        while unsent and self.is_up:
            try:
                unsent = unsent[os.write(self.REPORTS, unsent) :]
            except BlockingIOError:
                select.select([self.ORDERS], [self.REPORTS], [], self.patience)
                self.listen()
            except ConnectionError:
                self.is_up = False
        self._sent_at = time.monotonic()
