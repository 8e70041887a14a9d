"""Reading a text file however it was saved."""

from __future__ import annotations

import math
import re

from horovod._errors import ArgumentError

_MOST_BYTES = 4 << 20
# Among all code pages, a short file is too easily taken for an exotic one.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
# Editors and web pages put these into a file unseen.
_LOOKALIKES = str.maketrans(
    {"\xa0": " ", "\u202f": " ", "\u3000": " ", "\u200b": None, "\ufeff": None, "\x1a": None}
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
)


def read_text(path: str, what: str, most_bytes: int = _MOST_BYTES) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read the {what} {path}: {error.strerror}; check its path") from None
    if len(data) > most_bytes:
        raise ArgumentError(f"the {what} {path} is larger than the limit of {most_bytes >> 10:,} KiB; check its path")
    return decode(data, f"the {what} {path}")


def decode(data: bytes, source: str) -> str:
    """Return the text with plain newlines, spaces and quotes."""
    from charset_normalizer import from_bytes  # A job that reads no file starts faster without this import.

    # These files do not look like prose, and scoring them as prose mistakes valid UTF-8 for cp1252. With a sample of
    # one byte and no threshold, the library chooses only by the BOM and by what decodes without an error.
    match = from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match):
        raise ArgumentError(f"{source} is not text; save it as UTF-8")
    text = str(match).translate(_LOOKALIKES)
    return re.sub(r"\r+(\n)?", lambda returns: returns[1] or "\n" * len(returns[0]), text)
