"""Writing results to files, whole or not at all."""

import contextlib
import os
import secrets
import shutil
import subprocess
from pathlib import Path

from pcietopo.errors import OutputError

_PICTURE_FORMATS = ("svg", "png", "pdf")


def write_atomically(path: Path, data: bytes) -> None:
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # A pipe or a device cannot be replaced.
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OutputError(f"{path}: {error.strerror}. Check the folder and permissions.") from error


def refuse_unwritable(path: Path) -> None:
    """For work that is too long to lose to a mistyped path."""
    real = Path(os.path.realpath(path))
    is_stream = path.exists() and not path.is_file() and not path.is_dir()
    if not is_stream and (path.is_dir() or not os.access(real.parent, os.W_OK | os.X_OK)):
        raise OutputError(
            f"{path}: no file can be written there. Check the folder and permissions."
        )


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".pcietopo-{secrets.token_hex(6)}")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_diagram(path: Path, dot: str) -> None:
    """The file's ending chooses the format."""
    import graphviz

    ending = path.suffix.lower().removeprefix(".")
    if ending in ("dot", "gv"):
        write_atomically(path, dot.encode())
        return
    if ending not in _PICTURE_FORMATS:
        raise OutputError(f"{path}: unknown format. End the name in .svg, .png, .pdf or .dot.")
    try:
        picture = graphviz.pipe("dot", ending, dot.encode(), quiet=True)
    except graphviz.ExecutableNotFound as error:
        raise OutputError(
            f"{path}: drawing needs Graphviz's `dot` program. Install it (sudo apt install "
            "graphviz, sudo dnf install graphviz, brew install graphviz), or write a .dot file."
        ) from error
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip()
        raise OutputError(f"{path}: Graphviz failed ({cause}). Try .svg or .dot.") from error
    write_atomically(path, picture)
