"""Decoding PCI configuration space. Register names follow the specification.

Only the registers that we use are read, since on hardware each word is a slow bus access.
"""

import struct
from dataclasses import dataclass, field
from typing import Any

from pcietopo.hardware.chips import WIDE_ACS_REGISTERS
from pcietopo.model.device import (
    NO_ACS,
    Acs,
    AcsBit,
    Atomics,
    Bar,
    Device,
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


def decode_config(address: str, read: ReadBytes) -> Device:
    """Decode as much as ``read`` yields: 64 bytes without root, up to 4096 with it."""
    registers = _Registers(read)
    if read(0, 16) == b"\xff" * 16:
        return Device(address=address, responds=False)
    facts = _header(registers)
    if not facts:
        return Device(address=address)
    listed = _capabilities(registers)
    if (offset := listed.offsets.get(CAP_SUBSYSTEM)) and "secondary_bus" in facts:
        facts |= _subsystem(registers.dword(offset + 4))
    if offset := listed.offsets.get(CAP_EXPRESS):
        facts |= _express(registers, offset)
        facts |= _extended(registers, Device(address=address, **facts))
    elif listed.complete:
        facts |= {"port_type": "conventional"} | _NO_EXTENDED_CAPABILITIES
    return Device(address=address, **facts)


@dataclass
class _Registers:
    read: ReadBytes

    def raw(self, offset: int, size: int) -> int | None:
        data = self.read(offset, size)
        return int.from_bytes(data, "little") if len(data) == size else None

    def word(self, offset: int) -> int | None:
        """None also for all ones, which is what a failed read returns."""
        return None if (value := self.raw(offset, 2)) == 0xFFFF else value

    def dword(self, offset: int) -> int | None:
        return None if (value := self.raw(offset, 4)) == 0xFFFFFFFF else value


@dataclass
class _CapabilityList:
    offsets: dict[int, int] = field(default_factory=dict)
    complete: bool = False
    """Whether the walk reached the end, so that what it did not find is truly absent."""


def _bits(value: int | None, high: int, low: int) -> int | None:
    return None if value is None else (value >> low) & ((1 << (high - low + 1)) - 1)


def _flag(value: int | None, bit: int) -> bool | None:
    return None if value is None else bool(value >> bit & 1)


def _header(registers: _Registers) -> dict[str, Any]:
    class_code, header_type = registers.word(0x0A), _bits(registers.raw(0x0E, 1), 6, 0)
    if class_code is None or header_type is None:
        return {}
    facts: dict[str, Any] = {
        "responds": True,
        "class_id": f"{class_code:04x}",
        "memory_enabled": _flag(registers.word(0x04), 1),
    }
    if (ids := registers.dword(0x00)) is None:
        facts["virtual_function"] = True
    else:
        facts |= {"vendor_id": f"{ids & 0xFFFF:04x}", "device_id": f"{ids >> 16:04x}"}
    if header_type == 1:
        facts["secondary_bus"] = registers.raw(0x19, 1)
        facts["prefetch_window"] = _prefetch_window(registers)
    elif header_type == 0:
        facts |= _subsystem(registers.dword(0x2C))
        bars = memory_bar_registers(registers.read)
        facts["bar_registers_zero"] = None if bars is None else not any(bar.start for bar in bars)
    return facts


def _subsystem(ids: int | None) -> dict[str, str]:
    if not ids:
        return {}
    return {"subsystem_vendor_id": f"{ids & 0xFFFF:04x}", "subsystem_id": f"{ids >> 16:04x}"}


def memory_bar_registers(read: ReadBytes) -> list[Bar] | None:
    """Those that show they exist, by an address or their type bits. Sizes cannot be read."""
    if len(data := read(0x10, 24)) < 24:
        return None
    words = iter(enumerate(struct.unpack("<6I", data)))
    bars = []
    for index, low in words:
        high = next(words, (0, 0))[1] if low & 7 == 4 else 0
        if low and not low & 1:
            start = (high << 32 | low & ~0xF) or None
            bars.append(Bar(index=index, space="memory", start=start, prefetchable=bool(low & 8)))
    return bars


def with_dropped_bars(device: Device, registers: list[Bar] | None) -> Device:
    """The kernel forgets a BAR that it found no room for. Only the register still shows it."""
    if device.bars is None or not registers:
        return device
    known = {bar.index for bar in device.bars}
    dropped = (
        bar.model_copy(update={"start": None}) for bar in registers if bar.index not in known
    )
    bars = sorted((*device.bars, *dropped), key=lambda bar: bar.index)
    return device.model_copy(update={"bars": tuple(bars)})


def _prefetch_window(registers: _Registers) -> int | None:
    if len(data := registers.read(0x24, 12)) < 12:
        return None
    base, limit, base_high, limit_high = struct.unpack("<2H2I", data)
    first = base_high << 32 | (base & ~0xF) << 16
    last = limit_high << 32 | (limit & ~0xF) << 16 | 0xFFFFF
    return int(max(last - first + 1, 0)) if first else 0


def _capabilities(registers: _Registers) -> _CapabilityList:
    found = _CapabilityList()
    has_list = _flag(registers.word(0x06), 4)
    pointer = registers.raw(0x34, 1) if has_list else 0
    if has_list is None or pointer is None:
        return found
    offset, seen = pointer & ~3, set()
    while offset:
        header = registers.word(offset)
        if header is None or offset < 0x40 or offset in seen:
            return found
        seen.add(offset)
        found.offsets.setdefault(header & 0xFF, offset)
        offset = header >> 8 & ~3
    found.complete = True
    return found


def _extended_capabilities(registers: _Registers) -> _CapabilityList:
    found = _CapabilityList()
    offset, seen = _EXTENDED_START, set()
    while offset:
        header = registers.dword(offset)
        if header is None or offset < _EXTENDED_START or offset in seen:
            return found
        seen.add(offset)
        found.offsets.setdefault(header & 0xFFFF, offset)
        offset = header >> 20 & ~3
    found.complete = True
    return found


def _payload_bytes(code: int | None) -> int | None:
    return None if code is None else 128 << code


def _express(registers: _Registers, start: int) -> dict[str, Any]:
    flags = registers.word(start + 0x02)
    if flags is None:
        return {}
    port_type = _PORT_TYPES.get(flags >> 4 & 0xF)
    has_version_2 = flags & 0xF >= 2
    facts: dict[str, Any] = {
        "port_type": port_type,
        "max_payload": _payload_bytes(_bits(registers.dword(start + 0x04), 2, 0)),
        "payload": _payload_bytes(_bits(registers.word(start + 0x08), 7, 5)),
    }
    if port_type != "integrated":
        facts["link"] = _link(registers, start, has_version_2)
    if _flag(flags, 8) and port_type in ("root-port", "downstream", "pci-to-pcie"):
        facts["slot_number"] = _bits(registers.dword(start + 0x14), 31, 19)
    if has_version_2:
        facts["atomics"] = _atomics(registers.dword(start + 0x24), registers.word(start + 0x28))
    else:
        facts["atomics"] = Atomics()
    return facts


def _link(registers: _Registers, start: int, has_version_2: bool) -> LinkEnd:
    link_cap, link_status = registers.dword(start + 0x0C), registers.word(start + 0x12)
    link_cap_2 = control_2 = status_2 = None
    if has_version_2:
        link_cap_2 = registers.dword(start + 0x2C)
        control_2 = registers.word(start + 0x30)
        status_2 = registers.word(start + 0x32)
    retimers = _bits(status_2, 7, 6)
    return LinkEnd(
        gen=valid_generation(_bits(link_status, 3, 0)),
        width=valid_width(_bits(link_status, 9, 4)),
        max_gen=valid_generation(_bits(link_cap, 3, 0)),
        max_width=valid_width(_bits(link_cap, 9, 4)),
        port_number=_bits(link_cap, 31, 24),
        supported_gen=valid_generation((_bits(link_cap_2, 7, 1) or 0).bit_length()),
        target_gen=valid_generation(_bits(control_2, 3, 0)),
        speed_change_disabled=_flag(control_2, 5),
        retimers=None if retimers is None else retimers.bit_length(),
    )


def _atomics(capability: int | None, control: int | None) -> Atomics | None:
    if capability is None or control is None:
        return None
    return Atomics(
        routes=bool(_flag(capability, 6)),
        completes=tuple(32 << n for n in range(3) if _flag(capability, 7 + n)),
        requests=bool(_flag(control, 6)),
        blocks_egress=bool(_flag(control, 7)),
    )


def _extended(registers: _Registers, device: Device) -> dict[str, Any]:
    listed = _extended_capabilities(registers)
    facts: dict[str, Any] = {}
    if listed.complete:
        facts |= _NO_EXTENDED_CAPABILITIES
    if offset := listed.offsets.get(EXT_ACS):
        facts["acs"] = _acs(registers, offset, WIDE_ACS_REGISTERS.match(device))
    if offset := listed.offsets.get(EXT_ATS):
        facts["ats_enabled"] = _flag(registers.word(offset + 6), 15)
    if offset := listed.offsets.get(EXT_RESIZABLE_BAR):
        facts["resizable_bars"] = _resizable_bars(registers, offset)
    if offset := listed.offsets.get(EXT_AER):
        facts["aer_uncorrectable_status"] = registers.dword(offset + 0x04)
        facts["aer_correctable_status"] = registers.dword(offset + 0x10)
    if (offset := listed.offsets.get(EXT_SERIAL)) and (serial := registers.raw(offset + 4, 8)):
        facts["serial"] = serial.to_bytes(8, "big").hex("-")
    return facts


def _acs(registers: _Registers, start: int, wide_registers: bool) -> Acs | None:
    capability = registers.word(start + 4)
    control = registers.word(start + (8 if wide_registers else 6))
    if capability is None or control is None:
        return None
    egress_ports = None
    if control & AcsBit.EgressCtrl and not wide_registers:
        length = capability >> 8 or 256
        if (vector := registers.raw(start + 8, (length + 7) // 8)) is not None:
            egress_ports = tuple(port for port in range(length) if vector >> port & 1)
    return Acs(capability=capability & 0x7F, control=control & 0x7F, egress_ports=egress_ports)


def _resizable_bars(registers: _Registers, start: int) -> tuple[ResizableBar, ...] | None:
    bars = []
    for entry in range(_bits(registers.dword(start + 8), 7, 5) or 0):
        sizes = registers.dword(start + 4 + 8 * entry)
        control = registers.dword(start + 8 + 8 * entry)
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
