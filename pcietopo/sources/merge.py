"""Merging what several inputs say about one machine."""

from collections.abc import Sequence
from typing import TypeVar

from pcietopo.errors import InputError
from pcietopo.model.address import address_order, short_address
from pcietopo.model.device import Device, LinkEnd
from pcietopo.model.record import Missing, Record
from pcietopo.model.snapshot import Cpu, Host, Snapshot

R = TypeVar("R", bound=Record)

# Other records, such as an ACS reading, are taken whole from one input or not at all.
_MERGED_BY_FIELD = (LinkEnd, Host, Cpu)
_MUST_AGREE = {
    "vendor_id": "has the vendor id",
    "device_id": "has the device id",
    "parent": "is below",
    "secondary_bus": "leads to bus number",
}


def fill_in(record: R, other: R) -> R:
    """``record``, with what it lacks taken from ``other``."""
    gained = {}
    for name, theirs in other:
        ours = getattr(record, name)
        if ours is None and theirs is not None:
            gained[name] = theirs
        elif isinstance(ours, _MERGED_BY_FIELD):
            gained[name] = fill_in(ours, theirs)
    return record.model_copy(update=gained)


def merge(inputs: Sequence[tuple[str, Snapshot]]) -> Snapshot:
    """Merge named inputs. Where two give the same fact, the earlier one wins."""
    devices: dict[str, Device] = {}
    first_seen_in: dict[str, str] = {}
    merged = Snapshot()
    changed_acs = []
    for name, snapshot in inputs:
        merged = fill_in(merged, snapshot)
        for device in snapshot.devices:
            if known := devices.get(device.address):
                _refuse_other_machine(known, first_seen_in[device.address], device, name)
                if known.acs and device.acs and known.acs.control != device.acs.control:
                    changed_acs.append(short_address(device.address))
            devices[device.address] = fill_in(known, device) if known else device
            first_seen_in.setdefault(device.address, name)
    snapshots = [snapshot for _, snapshot in inputs]
    missing = [gap for snapshot in snapshots for gap in snapshot.missing]
    if changed_acs:
        missing.append(
            Missing(
                what=f"which ACS settings of {', '.join(dict.fromkeys(changed_acs))} are in force: "
                "they are listed twice and differ, and the first was used",
                remedy="give the later listing alone",
            )
        )
    return merged.model_copy(
        update={
            "devices": tuple(devices[a] for a in sorted(devices, key=address_order)),
            "driver_gpus": next((s.driver_gpus for s in snapshots if s.driver_gpus), ()),
            "missing": tuple(dict.fromkeys(missing)),
            "modelled": any(snapshot.modelled for snapshot in snapshots),
        }
    )


def _refuse_other_machine(ours: Device, our_name: str, theirs: Device, their_name: str) -> None:
    for field, phrase in _MUST_AGREE.items():
        one, other = getattr(ours, field), getattr(theirs, field)
        if one is None or other is None or one == other:
            continue
        if our_name == their_name:
            raise InputError(
                f"{our_name}: {ours.address} {phrase} {one} in one place and {other} in "
                "another, so this file mixes two machines. Split it."
            )
        raise InputError(
            f"{our_name} and {their_name} are not the same machine: {ours.address} {phrase} "
            f"{one} in the first and {other} in the second. Give inputs from one machine and boot."
        )
