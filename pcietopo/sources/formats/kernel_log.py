"""What one boot's kernel log says: the IOMMU's mode, link errors, and GPUs that fell off."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from pcietopo.model.address import ADDRESS_PATTERN, parse_address
from pcietopo.model.device import AerCounters, Device, IommuMode

_XID_79 = re.compile(r"Xid \((?:PCI:)?([0-9a-fA-F:.]{7,16})\): 79\b")
# The address comes before each of these, which are quicker to find than it is.
_BUS_ERROR = re.compile(
    r"PCIe Bus Error: severity=([A-Za-z ()-]{5,30}),"
    r"|   \[ ?\d\d?\] (\w[\w -]{1,30}?)(?= {2}| \(|[ \t]*$)",
    re.M,
)
_FIRMWARE_ERROR = re.compile(
    rf"Hardware Error]: +(?:event severity: (\w+)|device_id: ({ADDRESS_PATTERN}))"
)
_ADDRESS = re.compile(rf"({ADDRESS_PATTERN}): (?:AER: )? *$")
_TOTALS = {
    "correctable": "TOTAL_ERR_COR",
    "nonfatal": "TOTAL_ERR_NONFATAL",
    "fatal": "TOTAL_ERR_FATAL",
}


def fallen_gpus(log: str) -> set[str]:
    return set(filter(None, map(parse_address, set(_XID_79.findall(log)))))


def device_facts(log: str, devices: Sequence[Device]) -> tuple[Device, ...]:
    """For the functions that are known from elsewhere."""
    errors, mode = _errors(log), _iommu_mode(log, devices)
    facts = (Device(address=d.address, aer=errors.get(d.address), iommu=mode) for d in devices)
    return tuple(device for device in facts if device.aer or device.iommu)


def _iommu_mode(log: str, devices: Sequence[Device]) -> IommuMode | None:
    """The kernel names its default domain whether or not there is an IOMMU."""
    has_groups = any(device.iommu_group is not None for device in devices)
    if not (has_groups or "to iommu group" in log or "iommu: Adding device" in log):
        return "off" if "PCI-DMA: Using software bounce" in log else None
    default = re.search(r"Default domain type: (Translated|Passthrough)", log)
    return None if default is None else "on" if default[1] == "Translated" else "pt"


def _errors(log: str) -> dict[str, AerCounters]:
    """The log is rate-limited and wraps around, so these are the least that there were."""
    counts: defaultdict[str, defaultdict[str, Counter[str]]] = defaultdict(
        lambda: defaultdict(Counter)
    )
    severity = "correctable"
    for found in _BUS_ERROR.finditer(log) if "PCIe Bus Error" in log else ():
        severity = _severity(found[1]) if found[1] else severity
        if device := _ADDRESS.search(log, max(found.start() - 32, 0), found.start()):
            counts[device[1]][severity][found[2] or _TOTALS[severity]] += 1
    for named, address in _FIRMWARE_ERROR.findall(log):
        severity = _severity(named) if named else severity
        if address:
            counts[address][severity][_TOTALS[severity]] += 1
    return {
        address: AerCounters(**{name: dict(table) for name, table in tables.items()})
        for address, tables in counts.items()
    }


def _severity(words: str) -> str:
    if words.lower().startswith("correct"):
        return "correctable"
    return "nonfatal" if "Non-Fatal" in words or words == "recoverable" else "fatal"
