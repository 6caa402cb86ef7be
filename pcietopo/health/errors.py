"""Errors on links, charged to the card below whichever end counted them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pcietopo.health.engine import Outcomes, Problem, Unknown, hardware_check
from pcietopo.health.links import Span, spans
from pcietopo.health.places import seat
from pcietopo.model.device import (
    AER_SEVERITIES,
    CORRECTABLE_BITS,
    HARMLESS_ERRORS,
    UNCORRECTABLE_BITS,
)
from pcietopo.model.reports import Severity
from pcietopo.topology.gpus import device_name
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint
from pcietopo.topology.tree import Node

_NOT_OF_THE_LINK = HARMLESS_ERRORS | {"CorrIntErr", "HeaderOF"}
# The specification allows for a rare bit error.
_RARE_PER_HOUR = 1 / 24
_ADVICE = (
    "Reseat the card, swap the riser or cable, or pin the slot to a lower generation in the "
    "firmware. `pcietopo watch` shows whether they go on."
)


@dataclass(frozen=True)
class Tally:
    """The errors of one link, from both of its ends."""

    is_counted: bool
    counts: dict[str, int]
    """By severity, and the driver's replays."""
    kinds: list[str]
    reporters: list[Node]
    sticky: list[str]
    hours: float | None

    @property
    def total(self) -> int:
        """One bad packet can be both an AER error and a replay."""
        aer = sum(count for name, count in self.counts.items() if name != "replays")
        return max(aer, self.counts.get("replays", 0))

    @property
    def per_hour(self) -> float | None:
        return self.total / self.hours if self.hours else None

    @property
    def words(self) -> str:
        names = {"correctable": "corrected", "nonfatal": "uncorrected", "fatal": "fatal"}
        parts = [
            f"{count:,} {f'{names[name]} error' if name in names else 'replay'}{'s' * (count > 1)}"
            for name, count in self.counts.items()
        ]
        if not parts:
            return f"error bits set, with no count ({', '.join(self.sticky)})"
        text = " and ".join(parts)
        if self.reporters:
            at = ", ".join(node.short for node in self.reporters)
            text += f" ({', '.join(self.kinds)}{'; ' * bool(self.kinds)}logged at {at})"
        rate = self.per_hour
        return text + (
            "" if rate is None else f", {rate:{',.0f' if rate >= 10 else '.2g'}} an hour"
        )


def tally(machine: Machine, nodes: Sequence[Node], gpu: Endpoint | None = None) -> Tally:
    """``gpu`` is given for a slot link, whose replays its driver counts."""
    counts: Counter[str] = Counter()
    kinds: Counter[str] = Counter()
    reporters = []
    is_counted = False
    for node in nodes:
        if (aer := node.device.aer) is None:
            continue
        is_counted = "noaer" not in machine.snapshot.host.pci_options()
        for severity in AER_SEVERITIES:
            counts[severity] += aer.count(severity)
            kinds.update(aer.kinds(severity))
        reporters += [node] if aer.count() else []
    if gpu and (driver := machine.driver.get(gpu.address)) and driver.pcie_replays:
        counts["replays"] = driver.pcie_replays
    uptime_s = machine.snapshot.host.uptime_s
    most = [name for name, _ in kinds.most_common(3)]
    hours = uptime_s / 3600 if uptime_s else None
    return Tally(is_counted, dict(+counts), most, reporters, _sticky_bits(nodes), hours)


def _sticky_bits(nodes: Sequence[Node]) -> list[str]:
    found = [
        name
        for node in nodes
        for bits, status in (
            (CORRECTABLE_BITS, node.device.aer_correctable_status),
            (UNCORRECTABLE_BITS, node.device.aer_uncorrectable_status),
        )
        for name, bit in bits.items()
        if (status or 0) >> bit & 1 and name not in _NOT_OF_THE_LINK
    ]
    return list(dict.fromkeys(found))


def slot_tally(machine: Machine, gpu: Endpoint) -> Tally:
    """At the port, and on the card down to the GPU."""
    chain = gpu.node.chain
    return tally(machine, chain[: chain.index(gpu.head) + 2], gpu)


def span_tally(span: Span) -> Tally:
    return (
        slot_tally(span.machine, span.gpus[0]) if span.is_slot else tally(span.machine, span.ends)
    )


def allowed_per_hour(span: Span) -> float | None:
    limits = (span.machine.demands[gpu.address].max_errors_per_hour for gpu in span.gpus)
    return min((limit for limit in limits if limit is not None), default=None)


@hardware_check
def link_errors(machine: Machine) -> Outcomes:
    """A link has counted errors since boot, or has sticky error bits, which are weak evidence."""
    on_the_way = set()
    for span in spans(machine, list(machine.gpus.values())):
        on_the_way.update(span.ends)
        found = span_tally(span)
        if not found.is_counted and span.is_slot:
            yield Unknown(_why_uncounted(machine), span.gpus)
        if found.total:
            advice = _ADVICE if span.is_slot else _ADVICE.replace("the card", "that board")
            yield span.problem(_severity(span, found), f"{span.name} has had {found.words}", advice)
        elif found.sticky:
            advice = (
                "Weak evidence: healthy links set these at boot. `pcietopo watch` counts new ones."
            )
            if span.is_slot and machine.state(span.gpus[0]) == "lost":
                advice = "Alone these are weak evidence, but this card was lost: see gpu-lost."
            yield span.problem("info", f"{span.name} has {found.words}", advice)
    on_the_way.update(node for gpu in machine.gpus.values() for node in gpu.node.chain)
    for port in machine.nodes.values():
        if port.is_port and port not in on_the_way:
            yield from _other_port(machine, port)


def _severity(span: Span, found: Tally) -> Severity:
    if "fatal" in found.counts:
        return "error"
    if found.per_hour is None and found.counts.keys() == {"replays"}:
        return "info"  # Healthy links gather some over months.
    limit = allowed_per_hour(span)
    rate, rare = found.per_hour, _RARE_PER_HOUR if limit is None else limit
    return "info" if "nonfatal" not in found.counts and rate and rate <= rare else "warning"


def _why_uncounted(machine: Machine) -> str:
    if "noaer" in machine.snapshot.host.pci_options():
        return "pci=noaer turns the counting of errors off; it does not cure them"
    if any(device.aer for device in machine.snapshot.devices):
        return "neither end of the link counts errors"
    return "no error counts were read. Only a scan or a snapshot has them, where the kernel has AER"


def _other_port(machine: Machine, port: Node) -> Outcomes:
    """A GPU that has vanished leaves its errors on its port."""
    found = tally(machine, [port, *port.children])
    if not found.total:
        return
    where = ", ".join(filter(None, [f"port {port.short}", seat(machine, port)]))
    card = port.children[0] if port.children else None
    holder = f"{device_name(card.device)} {card.short}" if card else "nothing now"
    what = f"the link at {where}, which holds {holder}, has had {found.words}"
    advice = (
        "No GPU is on this link." if card else "If a GPU sat there, it has dropped off the bus."
    )
    yield Problem("info" if card else "warning", (), what, advice, [port, *port.children[:1]])
