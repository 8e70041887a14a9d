"""A spare's line to its agent. Each report is a line of JSON with a kind and a text."""

from __future__ import annotations

import json
import os
from typing import NoReturn

# With this in ROUNDEL_SPARE, a Python only prints the greeting, to show that it can be a spare of this version.
PROBE, GREETING = "probe", b"roundel-spare-1"

STATEMENT = "statement"  # The spare begins its next import.
TEMPORARY = "temporary"  # A library is making this temporary file or folder.
READY = "ready"
REFUSED = "refused"  # The text has the reason, and the spare exits.
ACCEPTED = "accepted"  # The spare has taken its variables, and waits for GO.
GO = b"go\n"

# After these two reasons, a spare with fewer imports would do no better.
ENDED, NO_LIBRARY = "it has ended", "the script does not begin by importing a library"


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.descriptor = descriptor

    def report(self, kind: str, text: str = "") -> None:
        os.write(self.descriptor, json.dumps([kind, text]).encode() + b"\n")

    def refuse(self, reason: str) -> NoReturn:
        """Exit at once. An exception would not do, because the library that is being imported could catch it."""
        try:
            self.report(REFUSED, reason)
        finally:
            os._exit(1)

    def read_line(self) -> bytes:
        line = b""
        while not line.endswith(b"\n"):
            if not (more := os.read(self.descriptor, 1 << 16)):
                os._exit(1)
            line += more
        return line
