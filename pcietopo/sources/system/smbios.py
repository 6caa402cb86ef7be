"""The firmware's table of slots, SMBIOS type 9. Only root can read it."""

import struct

from pcietopo.model.address import make_address
from pcietopo.model.snapshot import FirmwareSlot
from pcietopo.sources.file_tree import FileTree

_ENTRIES = "sys/firmware/dmi/entries"
_SHORTEST_WITH_ADDRESS = 0x11
_USAGE = {3: False, 4: True}


def read_slots(files: FileTree) -> tuple[FirmwareSlot, ...] | None:
    names = (name for name in files.entries(_ENTRIES) if name.startswith("9-"))
    slots = (_slot(files.data(f"{_ENTRIES}/{name}/raw") or b"") for name in names)
    return tuple(filter(None, slots)) or None


def _slot(raw: bytes) -> FirmwareSlot | None:
    if len(raw) < _SHORTEST_WITH_ADDRESS or raw[1] < _SHORTEST_WITH_ADDRESS:
        return None
    strings = raw[raw[1] :].split(b"\0")
    name = strings[raw[4] - 1].decode("latin-1").strip() if 0 < raw[4] <= len(strings) else ""
    segment, bus, devfn = struct.unpack_from("<HBB", raw, 0x0D)
    address = make_address(segment, bus, devfn >> 3, devfn & 7)
    return FirmwareSlot(name=name, address=address, in_use=_USAGE.get(raw[7])) if name else None
