"""Enumeration and hardware-database names through libudev, where there is one."""

from dataclasses import dataclass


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
    # pyudev raises ImportError without the library, and AttributeError with too old a one.
    except (ImportError, OSError, AttributeError, UnicodeError):
        return {}
