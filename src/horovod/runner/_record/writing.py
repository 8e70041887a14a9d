"""Keeping a job's record and the launcher's messages in the folder of --output-filename."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import logging.handlers
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from horovod.runner._record.journal import Journal
from horovod.runner._record.links import open_output

RECORD_NAME, LOG_NAME = "record.json", "launcher.log"
MOST_RECORD_BYTES = 64 << 20
_MOST_LOG_BYTES = 4 << 20  # in the log, and again in the one before it
_PERIOD_SECONDS = 3.0
_SETTLING_SECONDS = 0.05  # Events come in bursts, and the ranks' stacks follow a stall.
_LEAST_REST_SECONDS = 0.5
_REST_PER_WORK = 10  # A large record is written less often, since the coordinator shares this process.
_LAST_WRITE_SECONDS = 10.0  # A disk that hangs must not keep the launcher from exiting.


@contextlib.contextmanager
def keeping_in(folder: Path, journal: Journal, on_loss: Callable[[OSError], None]) -> Iterator[None]:
    """Write the files while the block runs, and record the job's end after it. `on_loss` gets each error."""
    log = _Log(folder / LOG_NAME)
    writer = _RecordWriter(folder / RECORD_NAME, journal, log, on_loss)
    journal.on_message, journal.on_event = log.write, writer.wake
    try:
        yield
    finally:
        journal.end()
        writer.finish()
        journal.on_message = lambda _: None
        with contextlib.suppress(OSError):
            log.close()


class _Log(logging.handlers.RotatingFileHandler):
    def __init__(self, path: Path) -> None:
        super().__init__(path, maxBytes=_MOST_LOG_BYTES, backupCount=1, encoding="utf-8", delay=True)
        self.setFormatter(logging.Formatter("[%(asctime)s] %(message)s"))
        self.error: OSError | None = None
        try:  # An earlier job may have used the folder.
            Path(f"{path}.1").unlink(missing_ok=True)
            open(path, "wb", opener=open_output).close()
        except OSError as error:
            self.error = error

    def _open(self) -> io.TextIOWrapper:
        return open(self.baseFilename, "a", encoding=self.encoding, opener=open_output)

    def write(self, text: str) -> None:
        self.handle(logging.makeLogRecord({"msg": text}))

    def handleError(self, record: logging.LogRecord) -> None:
        """Leave the error to the record's thread, since a message about it would come back here."""
        if isinstance(error := sys.exc_info()[1], OSError):
            self.error = error


class _RecordWriter:
    """Replaces the record soon after each event, and every few seconds, on a thread of its own."""

    def __init__(self, path: Path, journal: Journal, log: _Log, on_loss: Callable[[OSError], None]) -> None:
        self._path, self._journal, self._log, self._on_loss = path, journal, log, on_loss
        self._has_news, self._is_over = threading.Event(), threading.Event()
        self.wake = self._has_news.set
        with contextlib.suppress(OSError):  # If the disk is full, an earlier job's record must not pass for this one's.
            path.unlink()
        self.wake()
        self._thread = threading.Thread(target=self._run, name="roundel-record", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._is_over.set()
        self.wake()
        self._thread.join(_LAST_WRITE_SECONDS)

    def _run(self) -> None:
        had_news = False
        while True:
            # A second write follows each event at once, for the ranks that were slow to send their stacks.
            had_news = self._has_news.wait(0 if had_news else _PERIOD_SECONDS)
            self._is_over.wait(_SETTLING_SECONDS)
            self._has_news.clear()
            is_last, start = self._is_over.is_set(), time.process_time()
            self._write()
            if is_last:
                return
            if self._is_over.wait(max(_LEAST_REST_SECONDS, _REST_PER_WORK * (time.process_time() - start))):
                had_news = True

    def _write(self) -> None:
        record = self._journal.to_json()
        while len(text := json.dumps(record, separators=(",", ":"))) > MOST_RECORD_BYTES:
            largest = "histories" if record["histories"] else "ranks"
            if not record[largest]:
                break
            record[largest] = record[largest][1:] if largest == "histories" else []
        draft = self._path.with_name(f".{self._path.name}.draft")
        try:
            with open(draft, "w", encoding="ascii", opener=open_output) as file:
                file.write(text)
            draft.replace(self._path)
        except OSError as error:  # The record before this one stands.
            with contextlib.suppress(OSError):
                draft.unlink()
            self._on_loss(error)
        if self._log.error:
            self._on_loss(self._log.error)
