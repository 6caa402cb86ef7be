"""PCI functions from sysfs, live or copied."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from pcietopo.model.address import ADDRESS_PATTERN, address_order, bus_of, short_address
from pcietopo.model.device import AER_SEVERITIES, AerCounters, Bar, Device, IommuMode, LinkEnd
from pcietopo.model.rates import generation_of, valid_width
from pcietopo.model.record import Missing
from pcietopo.model.snapshot import Host, Snapshot
from pcietopo.sources.config_space import decode_config, memory_bar_registers, with_dropped_bars
from pcietopo.sources.file_tree import FileTree
from pcietopo.sources.host import read_host
from pcietopo.sources.kfd import read_kfd
from pcietopo.sources.merge import fill_in

DEVICES = "sys/bus/pci/devices"

_NVIDIA_GPUS = "proc/driver/nvidia/gpus"
_ADDRESS = re.compile(ADDRESS_PATTERN)
_HOST_BRIDGE = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")
_IOMMU_MODES: dict[str, IommuMode] = {
    "identity": "pt",
    "DMA": "on",
    "DMA-FQ": "on",
}
_RESOURCE_IO, _RESOURCE_PREFETCH, _RESOURCE_UNSET = 0x100, 0x2000, 0x20000000


def read_sysfs(files: FileTree, folders: Iterable[str] | None = None) -> Snapshot:
    """Read the host, its PCI functions and KFD. ``folders`` replaces our own enumeration."""
    snapshot = read_functions(files, read_host(files), folders)
    listed = files.entries(_NVIDIA_GPUS)
    devices = tuple(_with_minor(files, d) if d.address in listed else d for d in snapshot.devices)
    return snapshot.model_copy(update={"devices": devices, "driver_gpus": read_kfd(files)})


def _with_minor(files: FileTree, device: Device) -> Device:
    if device.is_asleep or device.responds is False:
        return device
    text = files.text(f"{_NVIDIA_GPUS}/{device.address}/information") or ""
    match = re.search(r"^Device Minor:\s*(\d{1,6})$", text, re.MULTILINE)
    return device.model_copy(update={"nvidia_minor": int(match[1])}) if match else device


def read_functions(files: FileTree, host: Host, folders: Iterable[str] | None = None) -> Snapshot:
    slots = _slot_names(files)
    iommu = IommuReader(files, host.cmdline)
    folder_of = {f.rpartition("/")[2]: f for f in folders or _enumerate(files)}
    cached = {
        address: _cached_facts(files, address, folder_of[address], slots, iommu)
        for address in sorted(filter(_ADDRESS.fullmatch, folder_of), key=address_order)
    }
    untouched = _would_wake_something(cached)
    devices = tuple(
        device if address in untouched else with_registers(files, folder_of[address], device)
        for address, device in cached.items()
    )
    missing: tuple[Missing, ...] = ()
    if untouched:
        listed = ", ".join(short_address(address) for address in cached if address in untouched)
        missing = (
            Missing(
                what=f"the links and registers of {listed}: reading them would wake a "
                "device that is powered off",
                remedy="scan again while the device is in use",
            ),
        )
    return Snapshot(host=host, devices=devices, missing=missing)


def _enumerate(files: FileTree) -> list[str]:
    listed = [files.resolve(f"{DEVICES}/{name}") for name in files.entries(DEVICES)]
    found = [folder for folder in listed if folder and files.exists(folder)]
    return found or list(_walk(files, "sys/devices"))


def _walk(files: FileTree, folder: str) -> Iterator[str]:
    """For copies that lost their links, and with them the kernel's list of devices."""
    for name in files.entries(folder):
        path = f"{folder}/{name}"
        is_function = _ADDRESS.fullmatch(name)
        if (is_function or _HOST_BRIDGE.fullmatch(name)) and files.resolve(path) == path:
            if is_function:
                yield path
            yield from _walk(files, path)


def _cached_facts(
    files: FileTree, address: str, folder: str, slots: dict[str, str], iommu: "IommuReader"
) -> Device:
    """What the kernel answers from memory. Reading it wakes nothing."""

    def hex_id(name: str, shift: int = 0) -> str | None:
        value = files.number(f"{folder}/{name}", 16)
        return None if value is None or value >> shift >= 0xFFFF else f"{value >> shift:04x}"

    class_id = hex_id("class", shift=8)
    subsystem_vendor = hex_id("subsystem_vendor")
    has_subsystem = subsystem_vendor != "0000"
    removable = files.text(f"{folder}/removable")
    return Device(
        address=address,
        vendor_id=hex_id("vendor"),
        device_id=hex_id("device"),
        subsystem_vendor_id=subsystem_vendor if has_subsystem else None,
        subsystem_id=hex_id("subsystem_device") if has_subsystem else None,
        class_id=class_id,
        driver=files.link_name(f"{folder}/driver"),
        virtual_function=files.link_name(f"{folder}/physfn") is not None,
        removable={"removable": True, "fixed": False}.get(removable or ""),
        numa_node=files.number(f"{folder}/numa_node"),
        local_cpus=files.text(f"{folder}/local_cpulist"),
        slot_name=slots.get(address[:-2]) or slots.get(bus_of(address)),
        power_state=_power_state(files, folder, class_id),
        bars=_bars(files.text(f"{folder}/resource")),
        aer=aer_counters(files, folder),
        **_place(folder),
        **iommu.read(folder),
    )


def _place(folder: str) -> dict[str, Any]:
    """The path is the tree. A VMD's root bus nests under the VMD device, which is its parent."""
    above = folder.split("/")[:-1]
    parent = next((part for part in reversed(above) if _ADDRESS.fullmatch(part)), None)
    if above and _HOST_BRIDGE.fullmatch(above[-1]):
        return {"parent": parent, "on_root_bus": True}
    return {"parent": parent, "on_root_bus": False if parent else None}


def _power_state(files: FileTree, folder: str, class_id: str | None) -> str | None:
    state = files.text(f"{folder}/power_state")
    if state is None and (class_id or "").startswith("03"):
        return "suspended" if files.text(f"{folder}/power/runtime_status") == "suspended" else None
    return None if state in ("unknown", "error") else state


def _would_wake_something(devices: dict[str, Device]) -> set[str]:
    """Reading config space or a link file resumes a powered-off device, and the bridge above.

    Functions of one card share its power, and a resuming bridge powers up what is below it.
    """
    untouched: set[str] = set()
    for sleeper in (device for device in devices.values() if device.is_asleep):
        if sleeper.parent is None:
            untouched.add(sleeper.address)
            continue
        untouched.update(other for other in devices if other[:-2] == sleeper.address[:-2])
        above = devices.get(sleeper.parent)
        while above and above.power_state != "D0" and above.address not in untouched:
            untouched.add(above.address)
            above = devices.get(above.parent or "")
    return untouched


def with_registers(files: FileTree, folder: str, device: Device) -> Device:
    decoded, registers = _decode(files, folder, device.address)
    device = fill_in(device, decoded)
    device = with_dropped_bars(device, registers)
    if device.driver == "amdgpu" and device.power_state == "D0" and decoded.responds:
        busy = files.number(f"{folder}/gpu_busy_percent")
        device = device.model_copy(update={"busy_percent": busy})
    if decoded.responds is False or decoded.link.max_gen is not None:
        return device
    # Without root these four files are all there is to know of the link.
    link = LinkEnd(
        gen=generation_of(files.text(f"{folder}/current_link_speed")),
        width=valid_width(files.number(f"{folder}/current_link_width")),
        max_gen=generation_of(files.text(f"{folder}/max_link_speed")),
        max_width=valid_width(files.number(f"{folder}/max_link_width")),
    )
    return fill_in(device, Device(address=device.address, link=link))


def _decode(files: FileTree, folder: str, address: str) -> tuple[Device, list[Bar] | None]:
    with files.open(f"{folder}/config") as read:
        if read is None:
            return Device(address=address), None
        device = decode_config(address, read)
        has_bars = device.bar_registers_zero is not None
        return device, memory_bar_registers(read) if has_bars else None


def _bars(resource: str | None) -> tuple[Bar, ...] | None:
    if resource is None:
        return None
    bars = []
    for index, line in enumerate(resource.splitlines()[:6]):
        try:
            start, end, flags = (abs(int(number, 16)) for number in line.split())
        except ValueError:
            return None
        if flags or end:
            bars.append(
                Bar(
                    index=index,
                    space="io" if flags & _RESOURCE_IO else "memory",
                    start=None if flags & _RESOURCE_UNSET else start or None,
                    size=end - start + 1 if end > start else None,
                    prefetchable=bool(flags & _RESOURCE_PREFETCH),
                )
            )
    return tuple(bars)


def aer_counters(files: FileTree, folder: str) -> AerCounters | None:
    counters = {}
    for severity in AER_SEVERITIES:
        text = files.text(f"{folder}/aer_dev_{severity}") or ""
        # Older kernels put spaces in the names.
        if rows := re.findall(r"^(.+) (\d{1,20})$", text, re.MULTILINE):
            counters[severity] = {name: int(count) for name, count in rows}
    return AerCounters(**counters) if counters else None


def _slot_names(files: FileTree) -> dict[str, str]:
    """Keyed by an address without its function, or by a bus."""
    slots = "sys/bus/pci/slots"
    named = ((files.text(f"{slots}/{name}/address"), name) for name in files.entries(slots))
    return {address: name for address, name in named if address and name.isprintable()}


class IommuReader:
    def __init__(self, files: FileTree, cmdline: str | None) -> None:
        self._files = files
        # A partial copy may have left the groups out; then a missing link proves nothing.
        self._lists_groups = files.exists("sys/kernel/iommu_groups")
        self._passthrough = bool({"iommu=pt", "iommu.passthrough=1"} & {*(cmdline or "").split()})

    def read(self, folder: str) -> dict[str, Any]:
        group = self._files.link_name(f"{folder}/iommu_group")
        if group is None or not re.fullmatch("[0-9]{1,9}", group):
            off = self._lists_groups and not self._files.exists(f"{folder}/iommu_group")
            return {"iommu": "off" if off else None}
        kind = self._files.text(f"sys/kernel/iommu_groups/{group}/type")
        mode = _IOMMU_MODES.get(kind) if kind else "pt" if self._passthrough else None
        return {"iommu_group": int(group), "iommu": mode}
