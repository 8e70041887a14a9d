"""Merging the workers' output streams into one, line by line, with a prefix on each line."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable

LONGEST_HELD_LINE = 1 << 20
_LINE_ENDS = re.compile(rb"([\r\n])")


@dataclasses.dataclass(eq=False)
class _PendingLine:
    prefix: bytes
    text: bytearray = dataclasses.field(default_factory=bytearray)
    shown: int | None = None  # how much of the text has been written; None when it must start over, prefix first
    is_bar: bool = False  # The text follows a carriage return, so it is a progress bar, which may never end its line.
    returned: bool = False  # A carriage return came last. The next byte says whether that ends the line or redraws it.
    is_idle: bool = False  # Nothing has been added since show_if_idle() last looked.

    def has_unshown_text(self) -> bool:
        return len(self.text) > (self.shown or 0)


class LineMerger:
    """Holds a line back until it is whole, except a progress bar, which is shown as it is drawn.

    Bars share the last row, and an ordinary line starts below them. Nothing is decoded.
    """

    def __init__(self, stamp: Callable[[], bytes] = bytes) -> None:
        self._stamp = stamp
        self._lines: dict[bytes, _PendingLine] = {}
        self._on_last_row: _PendingLine | None = None
        self._merged = bytearray()

    def feed(self, prefix: bytes, data: bytes, *, at_once: bool = False) -> bytes:
        """Take more of the stream that has this prefix, and return what to write now."""
        line = self._lines.setdefault(prefix, _PendingLine(prefix))
        line.is_idle = False
        for piece in _LINE_ENDS.split(data):
            if piece == b"\n":
                self._end(line)
            elif piece == b"\r":
                line.returned = True
            elif piece:
                if line.returned:
                    self._redraw(line)
                line.text += piece
        if (at_once or line.is_bar or line.returned) and line.has_unshown_text():
            self._show(line)
        if len(line.text) > LONGEST_HELD_LINE:
            self._show(line)
            line.text.clear()
            line.shown = 0
        return self._take()

    def show_if_idle(self, prefix: bytes) -> bytes:
        """Show an unfinished line that has not grown since the last call, because it may be a prompt."""
        if line := self._lines.get(prefix):
            if line.is_idle and line.has_unshown_text():
                self._show(line)
            line.is_idle = True
        return self._take()

    def note_echo(self, prefix: bytes) -> None:
        """Forget a prompt, because the terminal has ended its row with the echo of the answer."""
        if (line := self._lines.get(prefix)) and line.shown is not None and not line.has_unshown_text():
            del self._lines[prefix]
            if line is self._on_last_row:
                self._on_last_row = None

    def finish(self, prefix: bytes) -> bytes:
        """End the last line of a stream, if it had no newline."""
        line = self._lines.pop(prefix, None)
        if line and (line.text or line is self._on_last_row):
            self._end(line)
        return self._take()

    def finish_all(self) -> bytes:
        return b"".join(self.finish(prefix) for prefix in list(self._lines))

    def _redraw(self, line: _PendingLine) -> None:
        if line.has_unshown_text():
            self._show(line)
        line.is_bar = True
        line.returned = False
        line.text.clear()
        line.shown = None

    def _end(self, line: _PendingLine) -> None:
        self._show(line)
        self._merged += b"\r\n" if line.returned else b"\n"
        self._on_last_row = None
        line.text.clear()
        line.shown = None
        line.is_bar = line.returned = False

    def _show(self, line: _PendingLine) -> None:
        current = self._on_last_row
        if current is not line or line.shown is None:
            if current is not None:
                self._merged += b"\r" if current.is_bar and line.is_bar else b"\n"
            self._merged += self._stamp() + line.prefix
            line.shown = 0
        self._merged += line.text[line.shown :]
        line.shown = len(line.text)
        self._on_last_row = line

    def _take(self) -> bytes:
        merged = bytes(self._merged)
        self._merged.clear()
        return merged
