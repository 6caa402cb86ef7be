"""Which card of an earlier reading is which card of a later one."""

from collections import Counter
from dataclasses import dataclass

from pcietopo.sources.redact import is_redacted
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint


@dataclass(frozen=True)
class Match:
    """Either side is None for a card that is in one reading only."""

    old: Endpoint | None
    new: Endpoint | None
    by_identity: bool = False


def match_cards(old: Machine, new: Machine) -> list[Match]:
    left, right = list(old.gpus.values()), list(new.gpus.values())
    known = _identities(old) | _identities(new)
    matches = []

    def agree(one: Endpoint, other: Endpoint) -> bool | None:
        """None where no kind of identity is known for both."""
        kinds = known[one].keys() & known[other].keys()
        return known[one][max(kinds)] == known[other][max(kinds)] if kinds else None

    def may_be_same(one: Endpoint, other: Endpoint) -> bool:
        models = one.node.device, other.node.device
        is_unread = any(device.device_id is None for device in models)
        return agree(one, other) is None and (is_unread or models[0].ids == models[1].ids)

    def take(one: Endpoint, other: Endpoint) -> None:
        matches.append(Match(one, other, by_identity=bool(agree(one, other))))
        left.remove(one)
        right.remove(other)

    for one in list(left):
        if same := next((other for other in right if agree(one, other)), None):
            take(one, same)
    for one in list(left):
        # A lost card shows no identity. One that has left its place may be that card now, and
        # the stranger in its place the one that was lost before.
        stranger = next((o for o in right if o.position == one.position and known[o]), None)
        before, now = ([card for card in side if not known[card]] for side in (left, right))
        is_swap = stranger and known[one] and one in left and len(before) == len(now) == 1
        if stranger and is_swap and may_be_same(one, now[0]) and may_be_same(before[0], stranger):
            take(one, now[0])
            take(before[0], stranger)
    for one in list(left):
        in_place = (other for other in right if one.position and other.position == one.position)
        if same := next((other for other in in_place if may_be_same(one, other)), None):
            take(one, same)
    for one in list(left):
        # A lost card has no UUID, but may be the only one that is left.
        fitting = [other for other in right if may_be_same(one, other)]
        is_sure = len(fitting) == 1 and sum(may_be_same(o, fitting[0]) for o in left) == 1
        unplaced = [other for other in fitting if None in (one.position, other.position)]
        # Where places are unknown, only the number of each model can be compared.
        unplaced.sort(key=lambda other: other.address != one.address)
        if is_sure or unplaced:
            take(one, (unplaced or fitting)[0])
    return [*matches, *(Match(one, None) for one in left), *(Match(None, other) for other in right)]


def _identities(machine: Machine) -> dict[Endpoint, dict[str, str]]:
    """Many cards share one PCIe serial number, which then tells nothing."""
    found = {
        gpu: {"uuid": machine.record(gpu).uuid, "serial": gpu.node.device.serial}
        for gpu in machine.gpus.values()
    }
    uses = Counter(value for kinds in found.values() for value in kinds.values())
    return {
        gpu: {k: v for k, v in kinds.items() if v and uses[v] == 1 and not is_redacted(v)}
        for gpu, kinds in found.items()
    }
