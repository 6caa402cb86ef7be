"""The answers of ``traffic``, ``pick`` and ``fleet``. Their fields are those of ``--json``."""

from typing import Literal

from pcietopo.model.record import Record
from pcietopo.model.results import Report, Route

HOST = "host"
"""The end of a flow that is host memory."""

Direction = Literal["up", "down", "across"]


class Flow(Record):
    """One stream of writes, and its share of the links."""

    src: str
    dst: str
    route: Route | Literal["host"]
    ceiling_gbs: float | None
    bottleneck: str | None


class LinkLoad(Record):
    """One direction of one link."""

    kind: Literal["pcie", "socket", "nvlink", "xgmi"]
    node: str
    direction: Direction
    description: str
    ceiling_gbs: float
    load_gbs: float
    flow_count: int
    saturated: bool


class Alternative(Record):
    """The same flows, if something were otherwise."""

    name: str
    assume: dict[str, str]
    total_ceiling_gbs: float | None
    flows: list[Flow]


class TrafficReport(Report):
    """``traffic --json``."""

    total_ceiling_gbs: float | None
    flows: list[Flow]
    links: list[LinkLoad]
    cases: list[Alternative]
    what_ifs: list[Alternative]
    notes: list[str]


class Choice(Record):
    """A set of GPUs, with its best ring."""

    gpus: list[str]
    ring: list[str]
    ceiling_gbs: float | None
    bottleneck: str | None
    route: Route | None
    numa_nodes: list[int] | None


class PickReport(Report, Choice):
    """``pick --json``."""

    env: dict[str, str]
    cpus: str | None
    nics: dict[str, str]
    reason: str
    runner_up: Choice | None
    runner_up_loses: str | None
    exhaustive: bool
    notes: list[str]


class Difference(Record):
    """One fact in which a host is unlike the most of its group."""

    place: str
    fact: str
    value: str
    usual: str
    usual_count: int
    message: str


class OddHost(Record):
    host: str
    path: str
    differences: list[Difference]


class HostGroup(Record):
    """Hosts of one layout."""

    layout: str
    hosts: list[str]
    odd: list[OddHost]


class Unreadable(Record):
    path: str
    reason: str


class FleetReport(Report):
    """``fleet --json``. The largest group comes first."""

    groups: list[HostGroup]
    unreadable: list[Unreadable]

    @property
    def exit_code(self) -> int:
        """1 where a host is odd; else 2 where a file could not be read."""
        return 1 if any(group.odd for group in self.groups) else 2 if self.unreadable else 0
