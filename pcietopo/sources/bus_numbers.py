"""Finding each function's parent from bus numbers, for inputs that do not draw the tree."""

from collections import defaultdict
from collections.abc import Sequence

from pcietopo.hardware.chips import find_chip
from pcietopo.hardware.ids import CPU_VENDORS
from pcietopo.model.address import bus_of, domain_of
from pcietopo.model.device import Device

_FIRST_VMD_DOMAIN = 0x10000


def place_by_bus_numbers(devices: Sequence[Device]) -> tuple[Device, ...]:
    """Fill in ``parent`` and ``on_root_bus``. In a filtered dump some functions get neither."""
    on_bus: defaultdict[str, list[Device]] = defaultdict(list)
    bridge_to: dict[str, str] = {}
    for device in devices:
        bus = bus_of(device.address)
        on_bus[bus].append(device)
        # An unconfigured bridge points at bus 0, and a loop would need it to point backwards.
        if device.secondary_bus is not None and device.secondary_bus > int(bus[-2:], 16):
            bridge_to.setdefault(f"{bus[:-2]}{device.secondary_bus:02x}", device.address)
    vmd = _only_vmd(devices)

    placed = []
    for bus, functions in on_bus.items():
        place: dict[str, object] = {}
        if bus in bridge_to:
            place = {"parent": bridge_to[bus], "on_root_bus": False}
        elif _is_root_bus(bus, functions):
            under_vmd = vmd and domain_of(bus) >= _FIRST_VMD_DOMAIN > domain_of(vmd)
            place = {"parent": vmd if under_vmd else None, "on_root_bus": True}
        placed += [d if d.parent else d.model_copy(update=place) for d in functions]
    return tuple(placed)


def _is_root_bus(bus: str, functions: Sequence[Device]) -> bool:
    if any(device.on_root_bus is not None for device in functions):
        return any(device.on_root_bus for device in functions)
    return bus.endswith(":00") or any(_belongs_on_root_bus(device) for device in functions)


def _belongs_on_root_bus(device: Device) -> bool:
    if device.class_id == "0600" or device.port_type in ("root-port", "integrated"):
        return True
    # Without root, lspci prints bus numbers but no port types.
    chip = find_chip(device)
    may_be_root_port = device.vendor_id in CPU_VENDORS or "Root" in (device.name or "")
    is_known_switch = chip is not None and chip.hidden_link is None
    has_bus = device.port_type is None and device.secondary_bus is not None
    return has_bus and may_be_root_port and not is_known_switch


def _only_vmd(devices: Sequence[Device]) -> str | None:
    """lspci does not say which of several VMDs owns a domain."""
    found = [d.address for d in devices if (chip := find_chip(d)) and chip.kind == "vmd"]
    return found[0] if len(found) == 1 else None
