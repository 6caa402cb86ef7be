"""The least change to ACS that makes the redirected pairs direct. Nothing here runs it."""

from typing import Any

from pcietopo.health.engine import IN_A_GUEST
from pcietopo.health.kernel_options import option_values
from pcietopo.health.places import listing
from pcietopo.model.address import is_placeholder
from pcietopo.model.assumptions import Assumptions
from pcietopo.model.device import ACS_REDIRECT_BITS
from pcietopo.model.results import Pair
from pcietopo.rules.acs import isolates_by_quirk
from pcietopo.rules.diversions import diverting_ports, switch_mates, wants_p2p
from pcietopo.rules.predict import every_case, predict_pair
from pcietopo.rules.routing import Routing
from pcietopo.sources.live import PASSTHROUGH_DRIVERS
from pcietopo.topology.machine import Machine
from pcietopo.topology.tree import Node, walk

# The kernel's whole command line holds 2,048 bytes.
_LONGEST_OPTION = 1500


def plan_fix(machine: Machine) -> dict[str, Any]:
    """The fields of a ``FixReport``."""
    mates = [] if machine.virtual else list(switch_mates(machine))
    wanted = [routing for routing in mates if wants_p2p(routing)]
    diverting = {port for routing in wanted for port in diverting_ports(routing)}
    masks = {node: _redirect_bits(node) for node in machine.nodes.values() if node in diverting}
    stuck = [port for port in masks if isolates_by_quirk(port)]
    masks = {port: mask for port, mask in masks.items() if mask and port not in stuck}
    masks = {port: mask for port, mask in masks.items() if not is_placeholder(port.address)}
    obstacle = _obstacle(machine, wanted)
    fixed = _without_redirect(machine, masks)
    with_nics = any(
        not routing.case.between_gpus and diverting_ports(routing) for routing in wanted
    )
    after = _matrix(fixed, with_nics)
    return {
        "complete": obstacle is None,
        "ports": [port.address for port in masks],
        "commands": [_setpci(port, 0, mask) for port, mask in masks.items()],
        "undo": [_setpci(port, mask, mask) for port, mask in masks.items()],
        "kernel_option": _kernel_option(machine, list(masks)),
        "isolation": _isolation(machine, list(masks)),
        "warnings": _warnings(machine, list(masks)),
        "notes": [*filter(None, [obstacle]), *_notes(machine, mates, stuck, after)],
        "before": _matrix(machine, with_nics),
        "after": after,
    }


def _redirect_bits(port: Node) -> int:
    return port.device.acs.control & ACS_REDIRECT_BITS.value if port.device.acs else 0


def _setpci(port: Node, value: int, mask: int) -> str:
    """With a mask, setpci leaves the other bits alone: upstream forwarding must stay on."""
    return f"setpci -s {port.address} ECAP_ACS+6.w={value:04x}:{mask:04x}"


def _obstacle(machine: Machine, wanted: list[Routing]) -> str | None:
    if machine.virtual:
        return f"Nothing can be fixed from here: {IN_A_GUEST}."
    if not machine.gpus:
        return "No GPU was seen."
    if len(machine.gpus) > 1 and any(gpu.position is None for gpu in machine.gpus.values()):
        return "The input does not show the bridges above every GPU, so there may be more to fix."
    if any(routing.wiring.value == "unknown" for routing in wanted):
        return "The ACS of some ports was not read, so there may be more to fix. Run with sudo."
    return None


def _without_redirect(machine: Machine, masks: dict[Node, int]) -> Machine:
    """An assumed ACS is written into the facts first, or it would undo the change."""
    devices = []
    for device in machine.snapshot.devices:
        node = machine.nodes[device.address]
        acs = node.device.acs
        if acs and node in masks:
            acs = acs.model_copy(update={"control": acs.control & ~masks[node]})
        devices.append(device.model_copy(update={"acs": acs}))
    given = {key: value for key, value in machine.assumptions.given.items() if key != "acs"}
    facts = machine.snapshot.model_copy(update={"devices": tuple(devices)})
    return Machine(facts, Assumptions(given), machine.rig) if masks else machine


def _matrix(machine: Machine, nics: bool) -> list[Pair]:
    return [predict_pair(Routing(case)) for case in every_case(machine, nics)]


def _kernel_option(machine: Machine, ports: list[Node]) -> str | None:
    """By path, which survives renumbering. Only the last such option counts, so it is kept."""
    if not ports:
        return None
    devices = [port.position or port.address for port in ports]
    if len(";".join(devices)) > _LONGEST_OPTION and all(port.device.device_id for port in ports):
        devices = [f"pci:{port.device.ids}" for port in ports]
    earlier = "".join(option_values(machine, "disable_acs_redir")[-1:]).split(";")
    kept = [item for item in earlier if item and not item.strip("0123456789abcdefABCDEFpi:./")]
    return f"pci=disable_acs_redir={';'.join(dict.fromkeys([*kept, *devices]))}"


def _isolation(machine: Machine, ports: list[Node]) -> str | None:
    if not ports:
        return None
    switches = dict.fromkeys(port.parent for port in ports if port.parent)
    cards = {gpu.address for gpu in (*machine.gpus.values(), *machine.nics.values())}
    exposed = [node for switch in switches for node in walk(switch) if node.role == "endpoint"]
    others = [n.short for n in exposed if n.address not in cards and n.address.endswith(".0")]
    return (
        "A device below these ports can then read and write any device under the same switch, "
        "unseen by the IOMMU."
        + (f" Beside GPUs and NICs, that is {listing(others)}." if others else "")
        + " With the kernel option, IOMMU groups merge as well."
    )


def _warnings(machine: Machine, ports: list[Node]) -> list[str]:
    if not ports:
        return []
    warnings = []
    passed = [n.short for n in machine.nodes.values() if n.device.driver in PASSTHROUGH_DRIVERS]
    options = machine.snapshot.host.kernel_options()
    hints = [o.partition("=")[0] for o in options if o.startswith(("vfio", "pcie_acs_override"))]
    if passed or hints:
        sign = (
            f"{listing(passed[:6])} bound for passthrough" if passed else f"booted with {hints[0]}"
        )
        warnings.append(
            f"This host passes devices to guests ({sign}). Without redirect, a guest can write to "
            "its neighbours under the switch, and its own peer copies can reach the wrong device. "
            "Leave ACS on unless every such device stays on the host."
        )
    cleared = set(ports)
    below = (node for port in ports for node in walk(port) if node.is_port and node not in cleared)
    if any(map(_redirect_bits, below)):
        warnings.append(
            "Ports further down still redirect, and need upstream forwarding at these. Some "
            "kernels drop it with this option: after a reboot, see that lspci shows UpstreamFwd+."
        )
    return warnings


def _notes(
    machine: Machine, mates: list[Routing], stuck: list[Node], after: list[Pair]
) -> list[str]:
    notes = []
    if any(reason.rule == "iommu-detour" for pair in after for reason in pair.reasons):
        notes.append(
            "The IOMMU translates, which keeps pairs off the switch: add iommu=pt as well."
        )
    if stuck:
        notes.append(
            f"No register turns redirect off at {listing([port.short for port in stuck])}."
        )
    spared = {r.route for r in mates if diverting_ports(r) and not wants_p2p(r)}
    if "staged" in spared:
        notes.append(
            "Pairs whose driver gives no peer access are left alone, since their copies are staged "
            "whatever ACS does. With a patched driver, add --assume p2p=on."
        )
    if spared & {"nvlink", "xgmi"}:
        notes.append("Pairs on NVLink or xGMI are left alone, since they do not use the switch.")
    return notes
