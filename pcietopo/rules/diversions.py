"""The pairs whose route ACS can change, and the ports that do."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations

from pcietopo.hardware.classes import may_use_rdma
from pcietopo.rules.acs import completion_outcome
from pcietopo.rules.case import Case
from pcietopo.rules.routing import Routing
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint
from pcietopo.topology.tree import Node


def peers_of_gpus(machine: Machine) -> list[Endpoint]:
    nics = [nic for nic in machine.nics.values() if may_use_rdma(nic.node.device)]
    return [*machine.gpus.values(), *nics]


def switch_mates(machine: Machine) -> Iterator[Routing]:
    """Each ordered pair of a GPU and a GPU or NIC whose paths meet in a switch."""
    by_top: defaultdict[Node, list[Endpoint]] = defaultdict(list)
    for end in peers_of_gpus(machine):
        by_top[end.node.chain[-1]].append(end)
    for src, dst in (pair for ends in by_top.values() for pair in permutations(ends, 2)):
        has_gpu = src.address in machine.gpus or dst.address in machine.gpus
        if has_gpu and (case := Case(machine, src, dst)).switch:
            yield Routing(case)


def wants_p2p(routing: Routing) -> bool:
    """Whether the pair would send peer packets over PCIe, if ACS let it."""
    is_lost = any(routing.case.machine.state(end) == "lost" for end in routing.case.ends)
    return not is_lost and not routing.used_fabric and routing.permission.value


def diverting_ports(routing: Routing) -> list[Node]:
    """For a pair under one switch: the port that diverts its requests, and its read data."""
    case = routing.case
    ports = [case.src_turn] if routing.wiring.value in ("redirected", "blocked") else []
    return ports + ([case.dst_turn] if completion_outcome(case.dst_turn) == "redirected" else [])
