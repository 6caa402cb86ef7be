"""GPU fabrics. Where one joins a pair, the PCIe tree and ACS do not matter."""

from dataclasses import dataclass
from typing import Literal

from pcietopo.hardware.gpu_models import find_model, find_nvidia_chip
from pcietopo.hardware.ids import NVIDIA
from pcietopo.model.snapshot import NvLink
from pcietopo.rules.case import Case
from pcietopo.rules.engine import Answer, Question
from pcietopo.topology.nvlink import FABRIC, UNTRACED, Bond, bond, may_use_nvswitch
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
    links = [_links_to_switches(case, end) for end in case.ends]
    if not all(links):
        return None
    fewest = bond(case.src.node.device, min(links, key=len))
    seen = all(
        link.remote_kind == "switch" or link.remote in case.machine.nvswitches
        for link in (*links[0], *links[1])
    )
    far_end = "NVSwitches" if seen else "unseen ends, taken for NVSwitches"
    return Answer(
        Fabric("nvlink", fewest, links_read=True, switched=True),
        f"Each has at least {fewest.count} active NVLinks to {far_end}, shared by all its peers.",
        seen,
    )


@FABRICS.rule
def nvswitch_visible(case: Case) -> Joined:
    """With no driver data, NVSwitches on the PCI bus stand for links to them."""
    if not case.machine.nvswitches or not links_unread(case):
        return None
    if not all(may_use_nvswitch(end.node.device) for end in case.ends):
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


@FABRICS.rule
def nvlink_allowed(case: Case) -> Joined:
    """The links could not be traced, but the driver says that the pair can use NVLink."""
    if not links_unread(case) or case.driver_answer is None or case.driver_answer.nvlink != "ok":
        return None
    message = "The driver allows them NVLink. The links themselves could not be traced."
    return Answer(Fabric("nvlink", None, links_read=False), message, False)


def links_unread(case: Case) -> bool:
    """Whether a fabric could join the pair unseen. One GPU known to have no links rules it out."""
    known = [case.machine.nvlinks.get(end.address) for end in case.ends]
    refused = case.driver_answer is not None and case.driver_answer.nvlink not in ("ok", None)
    untraced = any(links is None or UNTRACED in links for links in known)
    return case.between_gpus and untraced and {} not in known and not refused


def _links_to_switches(case: Case, end: Endpoint) -> list[NvLink]:
    by_remote = case.machine.nvlinks.get(end.address, {})
    return [link for name in (FABRIC, *case.machine.nvswitches) for link in by_remote.get(name, ())]


def _usual_bond(case: Case) -> Bond | None:
    device = case.src.node.device
    model, chip = find_model(device), find_nvidia_chip(device)
    if model and model.links and chip and chip.nvlink_gbs:
        return Bond(model.links, model.links * chip.nvlink_gbs)
    return None
