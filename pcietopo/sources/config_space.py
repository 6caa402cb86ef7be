"""Decoding PCI configuration space. Register names follow the specification.

Only the registers that we use are read, since on hardware each word is a slow bus access.
"""

import struct
from functools import lru_cache
from typing import Any

from pcietopo.hardware.chips import WIDE_ACS_REGISTERS
from pcietopo.model.device import (
    NO_ACS,
    Acs,
    AcsBit,
    Atomics,
    Bar,
    LinkEnd,
    PortType,
    ResizableBar,
)
from pcietopo.model.rates import valid_generation, valid_width
from pcietopo.sources.file_tree import ReadBytes

CAP_SUBSYSTEM = 0x0D
CAP_EXPRESS = 0x10
EXT_AER = 0x01
EXT_SERIAL = 0x03
EXT_ACS = 0x0D
EXT_ATS = 0x0F
EXT_RESIZABLE_BAR = 0x15

_HEADER = struct.Struct("<4H2xH2xBx")
_NO_ATOMICS = Atomics()
_EXTENDED_START = 0x100
_NO_EXTENDED_CAPABILITIES = {"acs": NO_ACS, "ats_enabled": False, "resizable_bars": ()}
_PORT_TYPES: dict[int, PortType] = {
    0: "endpoint",
    1: "endpoint",
    4: "root-port",
    5: "upstream",
    6: "downstream",
    7: "pcie-to-pci",
    8: "pci-to-pcie",
    9: "integrated",
    10: "integrated",
}


Facts = dict[str, Any]
"""Fields of a ``Device``."""
BarRegisters = dict[int, int]
"""The memory BARs that show they exist, by an address or their type bits. Sizes cannot be read."""


def decode_config(read: ReadBytes) -> tuple[Facts, BarRegisters | None]:
    """Decode as much as ``read`` yields: 64 bytes without root, up to 4096 with it."""
    if len(start := read(0, 16)) < 16:
        return {}, None
    if start == b"\xff" * 16:
        return {"responds": False}, None
    vendor, device, command, status, class_code, header_type = _HEADER.unpack(start)
    if class_code == 0xFFFF:
        return {}, None
    facts: Facts = {
        "responds": True,
        "class_id": f"{class_code:04x}",
        "memory_enabled": None if command == 0xFFFF else bool(command & 2),
    }
    if vendor == device == 0xFFFF:
        facts["virtual_function"] = True
    else:
        facts |= {"vendor_id": f"{vendor:04x}", "device_id": f"{device:04x}"}
    bars, is_bridge = None, header_type & 0x7F == 1
    if is_bridge:
        facts["secondary_bus"] = _byte(read, 0x19)
    elif header_type & 0x7F == 0:
        facts |= subsystem_facts(_dword(read, 0x2C))
        if (bars := _bar_registers(read)) is not None:
            facts["bar_registers_zero"] = not any(value >> 4 for value in bars.values())
    offsets, is_complete = _capabilities(read, status)
    if is_bridge and CAP_SUBSYSTEM in offsets:
        facts |= subsystem_facts(_dword(read, offsets[CAP_SUBSYSTEM] + 4))
    if CAP_EXPRESS in offsets:
        facts |= _express(read, offsets[CAP_EXPRESS])
        facts |= _extended(read, facts)
    elif is_complete:
        facts |= {"port_type": "conventional"} | _NO_EXTENDED_CAPABILITIES
    # The room for large BARs is set by the window at the top.
    if is_bridge and facts.get("port_type") not in ("upstream", "downstream"):
        facts["prefetch_window"] = _prefetch_window(read)
    return facts, bars


def _byte(read: ReadBytes, offset: int) -> int | None:
    return data[0] if (data := read(offset, 1)) else None


def _word(read: ReadBytes, offset: int) -> int | None:
    """None also for all ones, which is what a failed read returns."""
    data = read(offset, 2)
    return data[0] | data[1] << 8 if len(data) == 2 and data != b"\xff\xff" else None


def _dword(read: ReadBytes, offset: int) -> int | None:
    data = read(offset, 4)
    return int.from_bytes(data, "little") if len(data) == 4 and data != b"\xff" * 4 else None


def _bits(value: int | None, high: int, low: int) -> int | None:
    return None if value is None else (value >> low) & ((1 << (high - low + 1)) - 1)


def _flag(value: int | None, bit: int) -> bool | None:
    return None if value is None else bool(value >> bit & 1)


def subsystem_facts(ids: int | None) -> Facts:
    if not ids or ids >> 32:
        return {}
    return {"subsystem_vendor_id": f"{ids & 0xFFFF:04x}", "subsystem_id": f"{ids >> 16:04x}"}


def _bar_registers(read: ReadBytes) -> BarRegisters | None:
    if len(data := read(0x10, 24)) < 24:
        return None
    words = enumerate(struct.unpack("<6I", data))
    bars = {}
    for index, low in words:
        high = next(words, (0, 0))[1] if low & 7 == 4 else 0
        if low and not low & 1:
            bars[index] = high << 32 | low
    return bars


def with_dropped_bars(
    bars: tuple[Bar, ...] | None, registers: BarRegisters | None
) -> tuple[Bar, ...] | None:
    """The kernel forgets a BAR that it found no room for. Only the register still shows it."""
    if bars is None or not registers:
        return bars
    dropped = [
        Bar(index=index, space="memory", prefetchable=bool(registers[index] & 8))
        for index in registers.keys() - [bar.index for bar in bars]
    ]
    return tuple(sorted((*bars, *dropped), key=lambda bar: bar.index)) if dropped else bars


def _prefetch_window(read: ReadBytes) -> int | None:
    if len(data := read(0x24, 12)) < 12:
        return None
    base, limit, base_high, limit_high = struct.unpack("<2H2I", data)
    first = base_high << 32 | (base & ~0xF) << 16
    last = limit_high << 32 | (limit & ~0xF) << 16 | 0xFFFFF
    return int(max(last - first + 1, 0)) if first else 0


def _capabilities(read: ReadBytes, status: int) -> tuple[dict[int, int], bool]:
    """Their offsets; and whether the walk reached the end, so that the rest are truly absent."""
    offsets: dict[int, int] = {}
    pointer = _byte(read, 0x34) if status & 0x10 else 0
    if status == 0xFFFF or pointer is None:
        return offsets, False
    offset, seen = pointer & ~3, set()
    while offset:
        header = _word(read, offset)
        if header is None or offset < 0x40 or offset in seen:
            return offsets, False
        seen.add(offset)
        offsets.setdefault(header & 0xFF, offset)
        offset = header >> 8 & ~3
    return offsets, True


def _extended_capabilities(read: ReadBytes) -> tuple[dict[int, int], bool]:
    offsets: dict[int, int] = {}
    offset, seen = _EXTENDED_START, set()
    while offset:
        header = _dword(read, offset)
        if header is None or offset < _EXTENDED_START or offset in seen:
            return offsets, False
        seen.add(offset)
        offsets.setdefault(header & 0xFFFF, offset)
        offset = header >> 20 & ~3
    return offsets, True


def _express(read: ReadBytes, start: int) -> Facts:
    flags = _word(read, start + 0x02)
    if flags is None:
        return {}
    port_type = _PORT_TYPES.get(flags >> 4 & 0xF)
    has_version_2 = flags & 0xF >= 2
    facts: Facts = {"port_type": port_type, "atomics": _NO_ATOMICS}
    if port_type != "integrated":
        registers = [_dword(read, start + 0x0C), _word(read, start + 0x12)]
        if has_version_2:
            registers += _dword(read, start + 0x2C), _dword(read, start + 0x30)
        facts["link"] = _link(*registers)
    if flags & 0x100 and port_type in ("root-port", "downstream", "pci-to-pcie"):
        facts["slot_number"] = _bits(_dword(read, start + 0x14), 31, 19)
    if has_version_2:
        facts["atomics"] = _atomics(_dword(read, start + 0x24), _word(read, start + 0x28))
    return facts


# A machine has many functions with the same registers, and a record is slow to make.
@lru_cache(maxsize=256)
def _link(
    capability: int | None,
    status: int | None,
    capability_2: int | None = None,
    control_and_status_2: int | None = None,
) -> LinkEnd:
    retimers = _bits(control_and_status_2, 23, 22)
    return LinkEnd(
        gen=valid_generation(_bits(status, 3, 0)),
        width=valid_width(_bits(status, 9, 4)),
        max_gen=valid_generation(_bits(capability, 3, 0)),
        max_width=valid_width(_bits(capability, 9, 4)),
        port_number=_bits(capability, 31, 24),
        supported_gen=valid_generation((_bits(capability_2, 7, 1) or 0).bit_length()),
        target_gen=valid_generation(_bits(control_and_status_2, 3, 0)),
        speed_change_disabled=_flag(control_and_status_2, 5),
        retimers=None if retimers is None else retimers.bit_length(),
    )


@lru_cache(maxsize=64)
def _atomics(capability: int | None, control: int | None) -> Atomics | None:
    if capability is None or control is None:
        return None
    return Atomics(
        routes=bool(_flag(capability, 6)),
        completes=tuple(32 << n for n in range(3) if _flag(capability, 7 + n)),
        requests=bool(_flag(control, 6)),
        blocks_egress=bool(_flag(control, 7)),
    )


def _extended(read: ReadBytes, header: Facts) -> Facts:
    offsets, is_complete = _extended_capabilities(read)
    facts: Facts = dict(_NO_EXTENDED_CAPABILITIES) if is_complete else {}
    if offset := offsets.get(EXT_ACS):
        is_wide = WIDE_ACS_REGISTERS.has(header.get("vendor_id"), header.get("device_id"))
        facts["acs"] = _acs(read, offset, is_wide)
    if offset := offsets.get(EXT_ATS):
        facts["ats_enabled"] = _flag(_word(read, offset + 6), 15)
    if offset := offsets.get(EXT_RESIZABLE_BAR):
        facts["resizable_bars"] = _resizable_bars(read, offset)
    if offset := offsets.get(EXT_AER):
        facts["aer_uncorrectable_status"] = _dword(read, offset + 0x04)
        facts["aer_correctable_status"] = _dword(read, offset + 0x10)
    if (offset := offsets.get(EXT_SERIAL)) and any(serial := read(offset + 4, 8)):
        facts["serial"] = serial[::-1].hex("-") if len(serial) == 8 else None
    return facts


def _acs(read: ReadBytes, start: int, wide_registers: bool) -> Acs | None:
    capability = _word(read, start + 4)
    control = _word(read, start + (8 if wide_registers else 6))
    if capability is None or control is None:
        return None
    egress_ports = None
    if control & AcsBit.EgressCtrl.value and not wide_registers:
        length = capability >> 8 or 256
        if len(data := read(start + 8, (length + 7) // 8)) * 8 >= length:
            vector = int.from_bytes(data, "little")
            egress_ports = tuple(port for port in range(length) if vector >> port & 1)
    return Acs(capability=capability & 0x7F, control=control & 0x7F, egress_ports=egress_ports)


def _resizable_bars(read: ReadBytes, start: int) -> tuple[ResizableBar, ...] | None:
    bars = []
    for entry in range(_bits(_dword(read, start + 8), 7, 5) or 0):
        sizes = _dword(read, start + 4 + 8 * entry)
        control = _dword(read, start + 8 + 8 * entry)
        if sizes is None or control is None or sizes < 0x10:
            return None
        bars.append(
            ResizableBar(
                index=control & 7,
                size=2**20 << (control >> 8 & 0x3F),
                largest=2**20 << (sizes.bit_length() - 5),
            )
        )
    return tuple(bars) or None
