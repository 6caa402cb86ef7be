"""Scanning the machine that we run on."""

from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from pcietopo.hardware.classes import is_gpu
from pcietopo.hardware.ids import NVIDIA
from pcietopo.model.address import short_address
from pcietopo.model.device import Device
from pcietopo.model.record import Missing
from pcietopo.model.snapshot import Snapshot
from pcietopo.sources import nvml, udev
from pcietopo.sources.file_tree import FileTree
from pcietopo.sources.merge import merge
from pcietopo.sources.names import complete_identities
from pcietopo.sources.sysfs import read_sysfs

# NVML leaves alone a card that is set aside for a guest.
_PASSTHROUGH_DRIVERS = ("vfio-pci", "pci-stub")


def scan_live(use_nvml: bool) -> Snapshot:
    listed = udev.list_pci_devices()
    snapshot = read_sysfs(FileTree(Path("/")), [device.folder for device in listed.values()])
    devices = complete_identities(
        device.model_copy(update={"vendor_name": entry.vendor_name, "name": entry.name})
        if (entry := listed.get(device.address))
        else device
        for device in snapshot.devices
    )
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    snapshot = snapshot.model_copy(update={"devices": devices, "taken_at": now})
    return merge([("sysfs", snapshot), ("NVML", _ask_driver(devices, use_nvml))])


def _ask_driver(devices: Sequence[Device], use_nvml: bool) -> Snapshot:
    gpus = [
        device
        for device in devices
        if device.vendor_id == NVIDIA
        and is_gpu(device)
        and not device.virtual_function
        and device.driver not in _PASSTHROUGH_DRIVERS
    ]
    if not use_nvml:
        return _skipped("it was turned off", "leave out --no-nvml") if gpus else Snapshot()
    if asleep := [short_address(gpu.address) for gpu in gpus if gpu.is_asleep]:
        return _skipped(f"it would wake {', '.join(asleep)}", "scan again while the GPU is in use")
    return nvml.query([gpu.address for gpu in gpus])


def _skipped(cause: str, remedy: str) -> Snapshot:
    return Snapshot(missing=(Missing(what=f"{nvml.FACTS}: {cause}", remedy=remedy),))
