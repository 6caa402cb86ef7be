"""GPU fabrics. Where one joins a pair, the PCIe tree and ACS do not matter."""

from dataclasses import dataclass
from typing import Literal

from pcietopo.hardware.gpu_models import find_model, find_nvidia_chip
from pcietopo.hardware.ids import NVIDIA
from pcietopo.rules.case import Case
from pcietopo.rules.engine import Answer, Question
from pcietopo.topology.nvlink import FABRIC, Bond, bond
from pcietopo.topology.paths import Endpoint


@dataclass(frozen=True)
class Fabric:
    route: Literal["nvlink", "xgmi"]
    bond: Bond | None
    links_read: bool
    switched: bool = False


FABRICS: Question[Case, Fabric] = Question()
Joined = Answer[Fabric] | None


@FABRICS.rule
def nvlink(case: Case) -> Joined:
    """Active NVLinks run from one GPU to the other."""
    for near, far in (case.ends, case.ends[::-1]):
        if links := case.machine.nvlinks.get(near.address, {}).get(far.address):
            fabric = Fabric("nvlink", bond(near.node.device, links), links_read=True)
            return Answer(fabric, f"Active NVLinks join them: {len(links)}.")
    return None


@FABRICS.rule
def nvswitch(case: Case) -> Joined:
    """Both have active NVLinks to NVSwitches, and one machine's NVSwitches are one fabric."""
    bonds = [_links_to_switches(case, end) for end in case.ends]
    if not all(found.count for found in bonds):
        return None
    fewest = min(bonds, key=lambda found: found.count)
    return Answer(
        Fabric("nvlink", fewest, links_read=True, switched=True),
        f"Each has at least {fewest.count} active NVLinks to NVSwitches, shared by all its peers.",
    )


@FABRICS.rule
def nvswitch_visible(case: Case) -> Joined:
    """With no driver data, NVSwitches on the PCI bus stand for links to them."""
    if not case.machine.nvswitches or not links_unread(case):
        return None
    if not all(_may_use_nvswitch(end) for end in case.ends):
        return None
    return Answer(
        Fabric("nvlink", _usual_bond(case), links_read=False, switched=True),
        f"This machine has {len(case.machine.nvswitches)} NVSwitches, which join its GPUs. The "
        "links themselves were not read.",
        False,
    )


@FABRICS.rule
def built_in_fabric(case: Case) -> Joined:
    """Some modules are never sold without their fabric."""
    one, other = (find_model(end.node.device) for end in case.ends)
    if not links_unread(case) or one is None or one is not other or one.fabric != "built-in":
        return None
    nvidia = case.src.node.device.vendor_id == NVIDIA
    return Answer(
        Fabric("nvlink" if nvidia else "xgmi", _usual_bond(case), False, switched=nvidia),
        f"The {one.name} always comes with {'NVLink' if nvidia else 'xGMI'}. The links "
        "themselves were not read.",
        False,
    )


def links_unread(case: Case) -> bool:
    """Whether a fabric could join the pair unseen. One GPU known to have no links rules it out."""
    known = case.machine.nvlinks
    return (
        case.between_gpus
        and any(end.address not in known for end in case.ends)
        and all(known.get(end.address, True) for end in case.ends)
    )


def _links_to_switches(case: Case, end: Endpoint) -> Bond:
    by_remote = case.machine.nvlinks.get(end.address, {})
    switches = (FABRIC, *case.machine.nvswitches)
    return bond(end.node.device, [link for name in switches for link in by_remote.get(name, ())])


def _may_use_nvswitch(end: Endpoint) -> bool:
    """A display card in the same box is not on the fabric."""
    device = end.node.device
    if model := find_model(device):
        return model.links is not None
    chip = find_nvidia_chip(device)
    return (
        chip.datacentre_only if chip else device.vendor_id == NVIDIA and device.class_id == "0302"
    )


def _usual_bond(case: Case) -> Bond | None:
    device = case.src.node.device
    model, chip = find_model(device), find_nvidia_chip(device)
    if model and model.links and chip and chip.nvlink_gbs:
        return Bond(model.links, model.links * chip.nvlink_gbs)
    return None
