"""The launcher's stdout and stderr, which carry the workers' output by rank and the launcher's own messages."""

from __future__ import annotations

import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from horovod._errors import ArgumentError
from horovod._logging import launcher_logger
from horovod.runner._output.line_merger import LineMerger
from horovod.runner._output.writer import Writer
from horovod.runner._record import Journal, as_event, check_link, open_output

_LOSS = "output is being lost, as {} cannot be written: {}. The job goes on."
_DEBUGGER = "pdb"  # in place of the name of a stream


class _File:
    """An output file. It is opened for each write, since a large job has more files than a process has descriptors."""

    def __init__(self, path: Path, on_loss: Callable[[OSError], None]) -> None:
        self._path, self._on_loss = path, on_loss
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            check_link(path.parent)
            open(path, "wb", opener=open_output).close()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            on_loss(error)

    def write(self, data: bytes, *, droppable: bool = True) -> None:
        try:
            with open(self._path, "ab", opener=open_output) as file:
                file.write(data)
        except OSError as error:  # A full disk must not end the job.
            self._on_loss(error)

    def close(self) -> int:
        return 0


class _Destination:
    def __init__(self, writer: Writer | _File, stamp: Callable[[], bytes]) -> None:
        self._merger = LineMerger(stamp)
        self._writer = writer
        self._lock = threading.Lock()

    def write(self, prefix: bytes, data: bytes, *, droppable: bool = True, at_once: bool = False) -> None:
        with self._lock:
            self._writer.write(self._merger.feed(prefix, data, at_once=at_once), droppable=droppable)

    def finish(self, prefix: bytes | None = None) -> None:
        with self._lock:
            last_lines = self._merger.finish_all() if prefix is None else self._merger.finish(prefix)
            self._writer.write(last_lines, droppable=False)

    def show_if_idle(self, prefix: bytes) -> None:
        with self._lock:
            if prompt := self._merger.show_if_idle(prefix):
                self._writer.write(prompt, droppable=False)

    def note_echo(self, prefix: bytes) -> None:
        with self._lock:
            self._merger.note_echo(prefix)

    def close(self) -> int:
        self.finish()
        return self._writer.close()


class Console:
    """Writes to descriptors or to text streams. Its warnings also go to its journal. Safe from any thread."""

    def __init__(self, stdout: int | TextIO = 1, stderr: int | TextIO = 2, *, timestamps: bool = False) -> None:
        self._stamp: Callable[[], bytes] = (lambda: time.ctime().encode()) if timestamps else bytes
        self._own_prefix = b" horovodrun: " if timestamps else b"horovodrun: "
        # If both streams go to one terminal or file, they share a merger, so that their lines do not interleave.
        is_shared = (
            os.path.sameopenfile(stdout, stderr)
            if isinstance(stdout, int) and isinstance(stderr, int)
            else stdout is stderr
        )
        self._stdout = _Destination(
            Writer(stdout, on_loss=None if is_shared else self._report_lost_stdout), self._stamp
        )
        self._is_terminal = isinstance(stdout, int) and os.isatty(stdout)
        self._stderr = self._stdout if is_shared else _Destination(Writer(stderr), self._stamp)
        self._streams = {"stdout": self._stdout, "stderr": self._stderr}
        self._copies: dict[bytes, _Destination] = {}
        self._folder: Path | None = None
        self._has_lost_copies = False
        self._shown_ranks: set[int] | None = None
        self._debugged: set[int] = set()
        self._ranks: dict[int, int] = {}  # by the worker's number, where an elastic job has assigned one
        self.journal = Journal()
        self.configure_log({})

    def configure_log(self, variables: Mapping[str, str]) -> None:
        """Apply the logging variables of a job, which take precedence over this process's environment."""
        log = launcher_logger({**os.environ, **variables}, self.print)
        least_shown = log.level

        def note(message: logging.LogRecord) -> bool:
            # An error that ends the job is in the journal before it is printed, so errors count only if they ask to.
            if kind := getattr(message, "event_kind", "warning" if message.levelno == logging.WARNING else None):
                self.journal.note(kind, message.getMessage())
            return message.levelno >= least_shown

        log.setLevel(min(least_shown, logging.WARNING))  # The journal gets even the warnings that are not shown.
        log.addFilter(note)
        self.log = log

    def copy_to(self, folder: str, size: int) -> None:
        """Also write each rank's streams to FOLDER/rank.N/, from when it is started."""
        self._folder, self._digits = Path(folder), len(str(size - 1))
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(f"cannot create {folder}: {error.strerror}; --output-filename takes a folder") from None

    def show_only(self, ranks: Collection[int]) -> None:
        """Leave out the stdout of other ranks. Their stderr and their copies are not affected."""
        self._shown_ranks = set(ranks)

    def assign_ranks(self, workers: Sequence[int]) -> None:
        """Note the workers of an elastic job, in rank order, for show_only(). Any other worker's rank is its number."""
        self._ranks = {worker: rank for rank, worker in enumerate(workers)}

    def begin(self, rank: int) -> None:
        try:
            for stream in self._streams:
                if copy := self._copies.get(_prefix(rank, stream)):  # After a restart, the files go on.
                    copy.finish()
                elif self._folder:
                    file = _File(self._folder / f"rank.{rank:0{self._digits}}" / stream, self.report_lost_copy)
                    self._copies[_prefix(rank, stream)] = _Destination(file, self._stamp)
        except OSError as error:
            raise ArgumentError(f"cannot write {error.filename}: {error.strerror}; change --output-filename") from None

    def write(self, rank: int, stream: str, data: bytes) -> None:
        prefix = _prefix(rank, stream)
        if copy := self._copies.get(prefix):
            copy.write(prefix, data)
        is_chosen = self._shown_ranks is None or self._ranks.get(rank, rank) in self._shown_ranks
        if stream == "stderr" or is_chosen or rank in self._debugged:
            self._streams[stream].write(prefix, data)

    def write_debugger(self, rank: int, data: bytes) -> None:
        """Show what a rank's debugger says at once. From now on that rank's stdout is shown too."""
        self._debugged.add(rank)
        self._stdout.write(_prefix(rank, _DEBUGGER), data, droppable=False, at_once=True)

    def show_prompt(self, rank: int) -> None:
        """Show a rank's unfinished lines, if they have not grown since the last call."""
        for stream, destination in self._streams.items():
            destination.show_if_idle(_prefix(rank, stream))

    def end_prompt(self, rank: int, is_typed: bool) -> None:
        """Note that a rank's prompt has been answered, on a terminal's keyboard or otherwise."""
        if is_typed and self._is_terminal:
            for stream in (*self._streams, _DEBUGGER):
                self._stdout.note_echo(_prefix(rank, stream))
        else:
            self._stdout.finish(_prefix(rank, _DEBUGGER))

    def finish(self, rank: int | None = None) -> None:
        """Write the unfinished lines of one rank, or of all."""
        for stream, destination in self._streams.items():
            destination.finish(None if rank is None else _prefix(rank, stream))

    def print(self, message: str) -> None:
        """Write one of the launcher's own messages, whatever the log level."""
        self.journal.note_message(message)
        self._stderr.write(self._own_prefix, os.fsencode(f"{message}\n"), droppable=False)

    def close(self) -> None:
        for copy in self._copies.values():
            copy.close()
        if self._stdout is not self._stderr and (unread := self._stdout.close()):
            self.log.warning(f"dropped the last {unread} bytes of output: nothing was reading it")
        self._stderr.close()

    def report_lost_copy(self, error: OSError) -> None:
        """Say, once, that a file in the folder of copy_to() cannot be written."""
        if not self._has_lost_copies:
            self._has_lost_copies = True
            self.log.error(_LOSS.format(self._folder, error.strerror), extra=as_event("warning"))

    def _report_lost_stdout(self, error: OSError) -> None:
        self.log.error(_LOSS.format("stdout", error.strerror or error), extra=as_event("warning"))


def _prefix(rank: int, stream: str) -> bytes:
    return f"[{rank}]<{stream}>:".encode()
