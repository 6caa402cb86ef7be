"""``lspci -t`` and ``-tv``. A function's bus is the one whose branch starts in its column."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pcietopo.model.address import make_address
from pcietopo.model.device import Device
from pcietopo.sources.lspci.identity import parse_description

_DRAWING = re.compile(r"[ |]*[-+\\]-?[-+\\\[\]0-9a-f:.]+")
_ITEM = re.compile(
    r"\[(?P<domain>[0-9a-f]{4,8}):(?P<bus>[0-9a-f]{2})]"
    r"|(?P<device>[01][0-9a-f])\.(?P<function>[0-7])"
    # Old releases print the domain in a bridge's range too.
    r"(?:-\[(?:[0-9a-f]{4,8}:)?(?P<secondary>[0-9a-f]{2})(?:-(?P<last>[0-9a-f]{2}))?])?"
)


@dataclass(frozen=True)
class _Branch:
    column: int
    """Where the functions on this bus start."""
    domain: int
    bus: int
    bridge: str | None
    last_bus: int = 0xFF


def parse_tree(lines: Sequence[str]) -> Iterator[Device]:
    """A line whose bus is not known for sure, as in a tree cut by grep, is left out."""
    branches: list[_Branch] = []
    for line in lines:
        drawing = _DRAWING.match(line)
        if drawing and _ITEM.search(drawing[0]):
            yield from _parse_line(drawing[0], line[drawing.end() :].strip(), branches)
        elif line.strip(" |"):
            branches.clear()


def _parse_line(drawing: str, description: str, branches: list[_Branch]) -> Iterator[Device]:
    for item in _ITEM.finditer(drawing):
        while branches and branches[-1].column > item.start():
            branches.pop()
        # Three characters, "-+-" or "---", join a bus to its first function; four follow a bridge.
        if item["domain"]:
            bridge = branches[-1].bridge if branches else None
            if bridge is None:
                branches.clear()
            domain, bus = int(item["domain"], 16), int(item["bus"], 16)
            branches.append(_Branch(item.end() + 3, domain, bus, bridge))
            continue
        if not branches or branches[-1].column != item.start():
            return
        branch = branches[-1]
        address = make_address(
            branch.domain, branch.bus, int(item["device"], 16), int(item["function"])
        )
        facts: dict[str, object] = {"parent": branch.bridge, "on_root_bus": branch.bridge is None}
        if item["secondary"]:
            secondary = int(item["secondary"], 16)
            if secondary and not branch.bus < secondary <= branch.last_bus:
                return  # The line that opened its true branch was filtered out.
            facts |= {"secondary_bus": secondary, "class_id": "0604"}
            last_bus = int(item["last"] or item["secondary"], 16)
            branches.append(_Branch(item.end() + 4, branch.domain, secondary, address, last_bus))
        elif drawing[item.end() :] == "--":
            facts["class_id"] = "0604"
        elif description:
            facts |= parse_description(description[:500])
        yield Device.model_validate({"address": address} | facts)


def looks_like_tree(text: str) -> bool:
    return re.search(r"[+\\]-[01][0-9a-f]\.[0-7]", text) is not None
