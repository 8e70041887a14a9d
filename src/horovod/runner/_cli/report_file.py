"""horovodrun --report-file, at the end of a job or from its record."""

from __future__ import annotations

import errno
import os
import tempfile
from pathlib import Path

from horovod._errors import ArgumentError
from horovod.runner import _report
from horovod.runner._output import Console
from horovod.runner._record import reading


def check_report_file(path: Path) -> None:
    """Raise ArgumentError now, if the page could not be written at the end. Nothing is left behind."""
    _report.check_available()
    try:
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # There may be room again by the end.
            raise _cannot_write(path, error) from None


def write_at_end(path: Path, console: Console) -> None:
    """Write the page of the job that has just ended. No error in that changes the job's exit code."""
    console.journal.end()
    if not console.journal.attempts:
        return
    try:
        _report.write_page(console.journal.to_json(), path)
    except Exception as error:
        console.log.error(f"the report {path} could not be written: {type(error).__name__}: {error}")
    else:
        console.print(f"the report is in {path}")


def write_from_record(place: Path, path: Path) -> None:
    source = reading.find_record(place)
    record = reading.read_record(source)
    check_report_file(path)
    if path.exists() and path.samefile(source):
        raise ArgumentError(f"--report-file {path} is the record itself; name another file, such as run.html")
    try:
        _report.write_page(record, path)
    except ArgumentError:
        raise
    except OSError as error:
        raise _cannot_write(path, error) from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise reading.damage_in(source, repr(error)[:200]) from None


def _cannot_write(path: Path, error: OSError) -> ArgumentError:
    return ArgumentError(f"cannot write {path}: {error.strerror}; give --report-file a file in a folder of yours")
