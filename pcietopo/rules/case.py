"""One ordered pair, with the geometry that the rules ask about."""

from functools import cached_property

from pcietopo.model.snapshot import PeerAccess
from pcietopo.topology.links import PhysicalLink
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint
from pcietopo.topology.tree import Node


class Case:
    """``src`` writes to ``dst``. ``measured_access`` is the driver's answer in a benchmark."""

    def __init__(
        self, machine: Machine, src: Endpoint, dst: Endpoint, measured_access: bool | None = None
    ) -> None:
        self.machine = machine
        self.src, self.dst = src, dst
        self.ends = (src, dst)
        self.measured_access = measured_access
        self.between_gpus = src.address in machine.gpus and dst.address in machine.gpus

        up, down = src.node.chain, dst.node.chain
        shared = sum(a is b for a, b in zip(reversed(up), reversed(down), strict=False))
        self.src_branch = up[: len(up) - shared]
        self.dst_branch = down[: len(down) - shared]
        self.trunk = up[len(up) - shared :]
        """The lowest common ancestor, then all above it."""

    @cached_property
    def switch(self) -> Node | None:
        """The upstream port of the switch in which the two paths meet."""
        return self.trunk[0] if self.trunk and self.trunk[0].role == "upstream" else None

    @property
    def src_turn(self) -> Node:
        """Under a shared switch: the port by which a request from ``src`` enters it."""
        return self.src_branch[-1]

    @property
    def dst_turn(self) -> Node:
        return self.dst_branch[-1]

    @cached_property
    def driver_answer(self) -> PeerAccess | None:
        return self.machine.answers.get((self.src.address, self.dst.address))

    @cached_property
    def direct_links(self) -> list[PhysicalLink]:
        """What a packet crosses if it turns in the shared switch: not the uplink."""
        shared = {link.lower for link in self.src.links} & {link.lower for link in self.dst.links}
        return [link for end in self.ends for link in end.links if link.lower not in shared]

    @cached_property
    def cpu_links(self) -> list[PhysicalLink] | None:
        """What a packet crosses on its way up to the CPU and down again."""
        up, down = self.machine.host_links(self.src), self.machine.host_links(self.dst)
        return None if up is None or down is None else up + down

    @cached_property
    def same_socket(self) -> bool | None:
        if self.machine.virtual:
            return None
        return self.machine.sockets.same_socket(self.src.node, self.dst.node)

    @cached_property
    def numa_nodes(self) -> tuple[int, int] | None:
        one, other = (self.machine.sockets.numa_node(end.node) for end in self.ends)
        return None if one is None or other is None else (one, other)

    def title(self, end: Endpoint) -> str:
        return self.machine.title(end)
