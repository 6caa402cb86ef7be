"""The functions that the tree is built from: as read, joined with the driver's, and as assumed."""

from pcietopo.model.assumptions import Assumptions
from pcietopo.model.device import ACS_ISOLATING_BITS, ACS_REDIRECT_BITS, Acs, Device
from pcietopo.model.snapshot import DriverGpu, Snapshot
from pcietopo.sources.merging.merge import fill_in
from pcietopo.topology.tree import Node


def join_driver_facts(snapshot: Snapshot) -> list[Device]:
    """The driver fills gaps in sysfs, and may know GPUs that sysfs does not show at all."""
    devices = {device.address: device for device in snapshot.devices}
    for gpu in snapshot.driver_gpus:
        known = devices.get(gpu.address)
        if known and known.responds:
            # A driver says node 0 where the firmware gave none.
            gpu = gpu.model_copy(update={"numa_node": None})
        devices[gpu.address] = fill_in(known, _as_device(gpu)) if known else _as_device(gpu)
    return list(devices.values())


def _as_device(gpu: DriverGpu) -> Device:
    return Device(
        address=gpu.address,
        vendor_id=gpu.vendor_id,
        device_id=gpu.device_id,
        class_id="0302",
        name=gpu.name,
        numa_node=gpu.numa_node,
        local_cpus=gpu.local_cpus,
        link=gpu.link,
    )


def apply_assumptions(node: Node, assumptions: Assumptions) -> None:
    """Rewrite a node's facts, so that the rules need not know a what-if from a reading."""
    changes: dict[str, object] = {}
    if iommu := assumptions.choice("iommu"):
        changes["iommu"] = iommu
    if setting := assumptions.choice("acs"):
        changes["acs"] = _assumed_acs(node, redirect=setting == "on")
    if changes:
        node.device = node.device.model_copy(update=changes)


def _assumed_acs(node: Node, redirect: bool) -> Acs:
    acs = node.device.acs or Acs(
        capability=ACS_ISOLATING_BITS.value if node.is_port else 0, control=0
    )
    control = acs.control & ~ACS_REDIRECT_BITS.value
    if redirect:
        control |= acs.capability & ACS_ISOLATING_BITS.value
    return Acs(capability=acs.capability, control=control)
