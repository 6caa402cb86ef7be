"""Reading small files below a root folder, live or copied, without ever leaving it."""

import os
from pathlib import Path

_MOST_LINKS = 40
_MOST_BYTES = 8 << 20
# No waiting on a named pipe, and no following a last link that was not resolved here.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)


class FileTree:
    """Paths are relative to the root, and links resolve as they would after a chroot.

    A copied sysfs may hold absolute links, which would otherwise lead into this machine's own.
    What cannot be read is None, so that a bad attribute costs that attribute only.
    """

    def __init__(self, root: Path) -> None:
        self._root = str(root).rstrip("/")
        self._resolved = {"": ""}

    def resolve(self, path: str, links_left: int = _MOST_LINKS) -> str | None:
        if path in self._resolved:
            return self._resolved[path]
        head, _, name = path.rpartition("/")
        folder = self.resolve(head, links_left)
        if folder is None or name in ("", "."):
            return folder
        if name == "..":
            return folder.rpartition("/")[0]
        real = f"{folder}/{name}".lstrip("/")
        if (target := self._link_target(real)) is not None:
            base = "" if target.startswith("/") else folder
            found = self.resolve(f"{base}/{target}", links_left - 1) if links_left else None
            if found is None:
                return None
            real = found
        self._resolved[path] = real
        return real

    def exists(self, path: str) -> bool:
        real = self.resolve(path)
        return real is not None and os.path.exists(f"{self._root}/{real}")

    def entries(self, path: str) -> list[str]:
        real = self.resolve(path)
        try:
            return [] if real is None else sorted(os.listdir(f"{self._root}/{real}"))
        except OSError:
            return []

    def link_name(self, path: str) -> str | None:
        """The last part of a link's target, which need not exist in a partial copy."""
        head, _, name = path.rpartition("/")
        folder = self.resolve(head)
        target = None if folder is None else self._link_target(f"{folder}/{name}")
        return None if target is None else _printable(target.rstrip("/").rpartition("/")[2])

    def open(self, path: str) -> int | None:
        """A read-only descriptor, which the caller closes."""
        real = self.resolve(path)
        try:
            return None if real is None else os.open(f"{self._root}/{real}", _OPEN_FLAGS)
        except OSError:
            return None

    def data(self, path: str, most: int = _MOST_BYTES) -> bytes | None:
        if (descriptor := self.open(path)) is None:
            return None
        data = b""
        try:
            while more := os.read(descriptor, min(most - len(data), 1 << 16)):
                data += more
        except OSError:
            return None
        finally:
            os.close(descriptor)
        return data

    def text(self, path: str) -> str | None:
        return (self.data(path) or b"").decode(errors="replace").strip("\0 \t\r\n") or None

    def number(self, path: str, base: int = 10) -> int | None:
        """None for -1 too, which is how the kernel says "unknown"."""
        try:
            value = int(self.text(path) or "", base)
        except ValueError:
            return None
        return value if value >= 0 else None

    def _link_target(self, real: str) -> str | None:
        try:
            return os.readlink(f"{self._root}/{real}")
        except OSError:
            return None


def _printable(file_name: str) -> str:
    return os.fsencode(file_name).decode(errors="replace")
