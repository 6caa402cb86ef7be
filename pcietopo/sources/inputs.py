"""Reading ``--from`` inputs: detect each one's format, then merge them."""

import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from pcietopo.errors import InputError, UsageError
from pcietopo.model.snapshot import Snapshot
from pcietopo.sources.bus_numbers import place_by_bus_numbers
from pcietopo.sources.file_tree import FileTree
from pcietopo.sources.lspci import parse_lspci
from pcietopo.sources.merge import merge
from pcietopo.sources.names import complete_identities
from pcietopo.sources.stored import looks_like_json, parse_snapshot
from pcietopo.sources.sysfs import read_sysfs
from pcietopo.sources.text import PathLike, display_name, read_text, tidy

_EXAMPLES = resources.files("pcietopo") / "examples"


def read_inputs(paths: Sequence[PathLike]) -> Snapshot:
    if not paths:
        raise UsageError("no input was given: name a file or a folder, or scan this machine")
    read = [(display_name(path), *_read_one(path)) for path in paths]
    snapshot = merge([(name, snapshot) for name, snapshot, _ in read])
    if all(is_stored for _, _, is_stored in read):
        # This machine's pci.ids must not change what a snapshot says.
        return snapshot
    devices = place_by_bus_numbers(complete_identities(snapshot.devices))
    return snapshot.model_copy(update={"devices": devices})


def read_example(name: str) -> Snapshot:
    names = sorted(f.name[:-5] for f in _EXAMPLES.iterdir() if f.name.endswith(".json"))
    if name not in names:
        raise UsageError(f"there is no example {name!r}: choose from {', '.join(names)}")
    return parse_snapshot((_EXAMPLES / f"{name}.json").read_text(encoding="utf-8"), name)


def _read_one(path: PathLike) -> tuple[Snapshot, bool]:
    """The facts, and whether they come from a stored snapshot."""
    name = display_name(path)
    if os.fspath(path) != "-" and os.path.isdir(path):
        return _read_folder(Path(path), name), False
    text = read_text(path)
    if looks_like_json(text):
        return parse_snapshot(text, name), True
    snapshot = parse_lspci(tidy(text), name)
    if not snapshot.devices:
        raise InputError(
            f"{name}: this is neither lspci output nor a pcietopo snapshot. Make one with "
            "`sudo lspci -Dvvvnnxxxx > FILE` or `sudo pcietopo snapshot -o FILE`."
        )
    return snapshot, False


def _read_folder(folder: Path, name: str) -> Snapshot:
    files = FileTree(folder)
    inside = files.entries("")
    # Archives often unpack into one folder of their own.
    if len(inside) == 1 and inside != ["sys"] and (only := files.resolve(inside[0])):
        files = FileTree(folder / only)
    if not files.exists("sys"):
        raise InputError(f"{name}: no sys/ in this folder. Give the one that holds sys/ and proc/.")
    return read_sysfs(files)
