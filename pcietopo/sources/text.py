"""Turning a user's file into clean text, however it was saved or pasted."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import sys
import zlib

from pcietopo.errors import InputError
from pcietopo.sources.limits import MOST_BYTES

PathLike = str | os.PathLike[str]

_COMPRESSIONS = {
    "gzip": (re.compile(rb"\x1f\x8b"), gzip.open),
    "bzip2": (re.compile(rb"BZh[1-9]1AY&SY"), bz2.open),
    "xz": (re.compile(rb"\xfd7zXZ\0"), lzma.open),
}
# One emoji would make Python spend four bytes on every character.
_LARGEST_UNICODE = 32 << 20
# Each is undone only if its mark is there, since a pattern is slow on a large file.
_DAMAGE = (
    ("\r", re.compile(r"\r+\n?"), "\n"),
    ("\x1b", re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]|\x1b\(B"), ""),
    ("\xa0", re.compile("\xc2?\xa0"), " "),
    ("\n>", re.compile(r"\n(?:> ?){1,20}"), "\n"),
    # Warnings on standard error land anywhere, even inside a line.
    ("pcilib:", re.compile(r"pcilib: .{0,300}\n"), ""),
    ("libkmod", re.compile(r"lspci: Unable to load libkmod.{0,300}\n"), ""),
)


def display_name(path: PathLike) -> str:
    name = os.fsencode(path).decode(errors="replace")
    return "standard input" if name == "-" else name


def read_bytes(path: PathLike) -> bytes:
    """Read a file, or standard input for ``-``, and undo its compression."""
    name = display_name(path)
    try:
        if os.fspath(path) == "-":
            data = sys.stdin.buffer.read(MOST_BYTES + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. Check the path and permissions.") from error
    # A browser may compress a download again.
    for _ in range(2):
        data = _decompress(data, name) if len(data) <= MOST_BYTES else data
    if len(data) > MOST_BYTES:
        raise InputError(f"{name}: over {MOST_BYTES >> 20} MiB. Cut it down to the part needed.")
    return data


def _decompress(data: bytes, name: str) -> bytes:
    for kind, (magic, open_compressed) in _COMPRESSIONS.items():
        if magic.match(data):
            try:
                with open_compressed(io.BytesIO(data)) as file:  # type: ignore[operator]
                    return bytes(file.read(MOST_BYTES + 1))
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise InputError(
                    f"{name}: damaged {kind} data ({error}). Copy it again."
                ) from error
    return data


def read_text(path: PathLike) -> str:
    return decode(read_bytes(path), display_name(path))


def decode(data: bytes, name: str) -> str:
    text = data.decode(_encoding(data), errors="replace")
    start = text[:4096]
    if sum(character < "\t" for character in start) > max(len(start) // 50, 2):
        raise InputError(f"{name}: this is binary data, not a tool's output. Check the path.")
    if not text or text.isspace():
        raise InputError(f"{name}: it is empty. Check the command that made it.")
    return text


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = (data[start:200:2].count(0) for start in (0, 1))
    if abs(even - odd) > 0.45 * len(data[:200]):
        return "utf-16-le" if odd > even else "utf-16-be"
    if len(data) > _LARGEST_UNICODE:
        return "latin-1"
    try:
        data.decode()
    except UnicodeDecodeError as error:
        # A file that was cut inside its last character is still UTF-8.
        return "utf-8-sig" if error.reason == "unexpected end of data" else "latin-1"
    return "utf-8-sig"


def tidy(text: str) -> str:
    """Undo what terminals, mail and forums do to a tool's output."""
    first_quote = re.match(r"(?:> ?){1,20}", text)
    text = text[first_quote.end() :] if first_quote else text
    for mark, pattern, replacement in _DAMAGE:
        if mark in text:
            text = pattern.sub(replacement, text)
    return text
