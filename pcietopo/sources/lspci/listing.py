"""lspci's listing: a heading per function, then its verbose lines, its hex, or both."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pcietopo.hardware.ids import NVIDIA
from pcietopo.model.address import parse_address
from pcietopo.model.device import Device
from pcietopo.sources.config_space import decode_config
from pcietopo.sources.lspci.identity import parse_class, parse_description
from pcietopo.sources.lspci.verbose import has_extended_capabilities, parse_verbose
from pcietopo.sources.merge import fill_in

_ADDRESS = r"(?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]"
# With -PP the address comes last in a path of bridges.
_HEADING = re.compile(rf"(?:{_ADDRESS}/)*({_ADDRESS})\s+([A-Za-z0-9][^:]{{2,80}}):\s+(.+)")
_HEX_ROW = re.compile(r"([0-9a-f]{1,2}0):((?:\s+[0-9a-f]{2}){16})")
# A prompt or a fence ends one command's output; the next may be a grep with no headings.
_END_OF_OUTPUT = re.compile(r"```|--$|[$#] |\S+@\S+[$#] |\[\S+@.*][$#] ")
_LONGEST_LINE = 1000


@dataclass
class _Entry:
    address: str
    class_text: str
    description: str
    lines: list[str] = field(default_factory=list)
    config: bytearray = field(default_factory=bytearray)
    ended: bool = False
    """Whether anything shows that lspci finished printing this function."""


def parse_listing(lines: Sequence[str]) -> list[Device]:
    entries = list(_entries(lines))
    extended_visible = any(has_extended_capabilities(entry.lines) for entry in entries)
    return [_device(entry, extended_visible) for entry in entries]


def _entries(lines: Sequence[str]) -> Iterator[_Entry]:
    entry = None
    for raw in lines:
        line = raw[:_LONGEST_LINE].strip()
        if entry and (row := _HEX_ROW.fullmatch(line)):
            # After a gap, later rows would be read at the wrong offsets.
            if int(row[1], 16) == len(entry.config):
                entry.config += bytes.fromhex("".join(row[2].split()))
            entry.ended = True
        elif heading := _HEADING.fullmatch(line):
            if entry:
                entry.ended = True
            address = parse_address(heading[1])
            assert address is not None
            entry = _Entry(address, " ".join(heading[2].split()), heading[3])
            yield entry
        elif _END_OF_OUTPUT.match(line):
            entry = None
        elif entry and line and not entry.config:
            entry.lines.append(" ".join(line.split()))
            entry.ended |= line.startswith(("Kernel driver", "Kernel modules"))


def _device(entry: _Entry, extended_visible: bool) -> Device:
    heading = Device.model_validate(
        {"address": entry.address, "class_id": parse_class(entry.class_text)}
        | parse_description(entry.description)
    )
    # A dead function's revision reads ff. Some Radeons truly have that one, but no NVIDIA card.
    if "(rev ff)" in entry.description and heading.vendor_id == NVIDIA:
        heading = heading.model_copy(update={"responds": False})
    verbose = parse_verbose(heading, entry.lines, entry.ended and extended_visible)
    config = bytes(entry.config)
    decoded = decode_config(entry.address, lambda offset, size: config[offset : offset + size])
    # The registers are the source of what the text says, so they win.
    device = fill_in(decoded, verbose)
    if device.virtual_function is None and device.memory_enabled:
        # A virtual function always reads as having memory decoding off.
        return device.model_copy(update={"virtual_function": False})
    return device
