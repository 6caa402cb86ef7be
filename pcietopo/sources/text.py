"""Turning a user's file into clean text, however it was saved or pasted."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib

from pcietopo.errors import InputError

PathLike = str | os.PathLike[str]

MOST_BYTES = 256 << 20

_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_QUOTING = re.compile(r"^(?:> ?)+", re.MULTILINE)


def display_name(path: PathLike) -> str:
    name = os.fsencode(path).decode(errors="replace")
    return "standard input" if name == "-" else name


def read_text(path: PathLike) -> str:
    """Read a file, or standard input for ``-``; gzip and the usual encodings are undone."""
    name = display_name(path)
    try:
        if os.fspath(path) == "-":
            data = sys.stdin.buffer.read(MOST_BYTES + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. Check the path and permissions.") from error
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{name}: damaged gzip data ({error}). Copy it again.") from error
    if len(data) > MOST_BYTES:
        raise InputError(f"{name}: over {MOST_BYTES >> 20} MiB. Cut it down to the part needed.")
    if data[257:262] == b"ustar":
        raise InputError(f"{name}: this is a tar archive. Unpack it and give the folder.")
    text = _decode(data)
    if not text.strip():
        raise InputError(f"{name}: it is empty. Check the command that made it.")
    return text


def tidy(text: str) -> str:
    """Undo what terminals, mail and forums do to a tool's output."""
    text = re.sub(r"\r+\n?", "\n", text).replace("\xa0", " ")
    return _QUOTING.sub("", _ANSI.sub("", text))


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("latin-1")
