"""Naming cards from inputs that may give no address for them, or none for their ports."""

from collections.abc import Sequence

from pcietopo.health.places import by_index, locate_all
from pcietopo.model.address import is_placeholder
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint


def name(machine: Machine, gpu: Endpoint) -> str:
    return names(machine, [gpu])


def names(machine: Machine, gpus: Sequence[Endpoint]) -> str:
    is_invented = any(is_placeholder(node.address) for gpu in gpus for node in gpu.node.chain)
    return by_index(machine, gpus) if is_invented else locate_all(machine, gpus)


def link_name(gpu: Endpoint, lower: str) -> str:
    """Of the link on this card's way that ends at ``lower``."""
    if lower == gpu.head.address:
        return "the link"
    return "an uplink" if is_placeholder(lower) else f"the uplink {lower}"
