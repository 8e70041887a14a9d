"""Reading a text file however it was saved."""

from __future__ import annotations

import codecs
import re

from horovod._errors import ArgumentError

_LOOKALIKES = str.maketrans(
    {"\xa0": " ", "\u202f": " ", "\u3000": " ", "\u200b": None, "\ufeff": None, "\x1a": None}
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
)


def read_text(path: str, what: str) -> str:
    try:
        with open(path, "rb") as file:
            return decode(file.read())
    except OSError as error:
        raise ArgumentError(f"cannot read the {what} {path}: {error.strerror}; check its path") from None


def decode(data: bytes) -> str:
    """Text with plain newlines, spaces and quotes."""
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    return re.sub(r"\r*\n|\r", "\n", text.translate(_LOOKALIKES))


def _encoding_of(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in data[:2]:
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8"
