"""Enumeration, hardware-database names and hot-plug events through libudev, where there is one."""

import time
from collections.abc import Callable
from dataclasses import dataclass

# pyudev raises ImportError without the library, and AttributeError with too old a one.
_NO_UDEV = (ImportError, OSError, AttributeError, UnicodeError)


@dataclass(frozen=True)
class UdevDevice:
    folder: str
    vendor_name: str | None
    name: str | None


def list_pci_devices() -> dict[str, UdevDevice]:
    """By address; empty where libudev is absent, and the caller then reads sysfs alone."""
    try:
        import pyudev

        return {
            device.sys_name: UdevDevice(
                folder=device.sys_path.lstrip("/"),
                vendor_name=device.properties.get("ID_VENDOR_FROM_DATABASE"),
                name=device.properties.get("ID_MODEL_FROM_DATABASE"),
            )
            for device in pyudev.Context().list_devices(subsystem="pci")
        }
    except _NO_UDEV:
        return {}


def watch_pci_devices() -> Callable[[float], tuple[str, str] | None] | None:
    """A function that waits so many seconds for an event, and gives its action and address."""
    try:
        import pyudev

        # The default source is silent where no udev daemon runs.
        monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        monitor.filter_by("pci")
        monitor.start()
    except _NO_UDEV:
        return None

    def next_event(seconds: float) -> tuple[str, str] | None:
        try:
            # It also returns early, with None, on another subsystem's event.
            device = monitor.poll(timeout=max(seconds, 0.001))
        except OSError:
            time.sleep(min(seconds, 0.1))  # Events were dropped. The caller lists devices anyway.
            return None
        return None if device is None else (device.action, device.sys_name)

    return next_event
