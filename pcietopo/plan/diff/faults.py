"""After cards were swapped: did a fault follow the card, or stay with the slot?"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from pcietopo.model.reports import Change
from pcietopo.plan.diff.matching import Match
from pcietopo.plan.diff.symptoms import Sight, Symptoms, is_alike, shows
from pcietopo.topology.paths import Endpoint
from pcietopo.topology.places import listing, locate

# Address space is the firmware's doing, so a swap says nothing of bar-unassigned.
_RULES = ("gpu-lost", "lanes-lost", "link-errors", "slow-link")


@dataclass(frozen=True)
class _Trial:
    """The faulty card in another place, or another card in its place."""

    now: Sight | None
    control: Sight | None
    """What that other place, or that other card, showed before."""

    def result(self, rule: str, faulty: Sight) -> bool | None:
        found = shows(rule, faulty, self.now) if self.now else None
        if not found or self.now is None or self.is_controlled(rule, faulty):
            return found
        # The other place or card may have a fault of its own.
        had_it = self.control is not None and shows(rule, faulty, self.control)
        return True if not had_it and is_alike(rule, faulty, self.now) else None

    def is_controlled(self, rule: str, faulty: Sight) -> bool:
        return self.control is not None and shows(rule, faulty, self.control) is False


@dataclass(frozen=True)
class _Swap:
    faulty: Sight
    card: _Trial
    slot: _Trial
    partner_vanished: bool
    """The card that made room for it is nowhere in the new reading."""


def follow_faults(before: Symptoms, after: Symptoms, matches: list[Match]) -> Iterator[Change]:
    earlier = {match.new: match.old for match in matches if match.new}
    for match in matches:
        was, card = match.old, match.new
        if was is None or was.position is None or (card and card.position is None):
            continue
        if card and card.position == was.position:
            if not match.by_identity:
                yield from _without_identity(before, after, was, card)
            continue
        former = before.at.get(card.position or "") if card else None
        successor = after.at.get(was.position)
        swap = _Swap(
            before.of(was),
            _Trial(_sight(after, card), _sight(before, former)),
            _Trial(_sight(after, successor), _sight(before, successor and earlier[successor])),
            partner_vanished=former is not None and former not in earlier.values(),
        )
        yield from _after_swap(swap, is_sure=match.by_identity or card is None)


def _sight(symptoms: Symptoms, gpu: Endpoint | None) -> Sight | None:
    return symptoms.of(gpu) if gpu else None


def _where(sight: Sight) -> str:
    return locate(sight.span.machine, sight.gpu)


def _after_swap(swap: _Swap, is_sure: bool) -> Iterator[Change]:
    alike: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for rule in _RULES:
        if rule in swap.faulty.faults and (found := _verdict(swap, rule)):
            alike[found].append(rule)
    for (verdict, words), rules in alike.items():
        message = f"The fault ({listing(rules)}) {words}"
        if not is_sure:
            message += " That holds if the card did move: it was not read by its UUID both times."
        trials = {"card": [swap.card], "slot": [swap.slot]}.get(verdict, [swap.card, swap.slot])
        devices = [trial.now.gpu.address for trial in trials if trial.now]
        yield Change(kind="fault", devices=devices, message=message, new=verdict)


def _verdict(swap: _Swap, rule: str) -> tuple[str, str] | None:
    card, slot, faulty = swap.card.now, swap.slot.now, swap.faulty
    with_card, with_slot = (trial.result(rule, faulty) for trial in (swap.card, swap.slot))
    if with_card and with_slot:
        return "both", "shows with the card and in its former slot. Suspect both."
    if card and with_card:
        words = f"followed the card, now {_where(card)}. Suspect the card"
        if not swap.card.is_controlled(rule, faulty):
            words += ", or its riser: that place was not seen to be free of it before"
        return "card", f"{words}."
    if slot and with_slot:
        words = f"stayed with the slot, now {_where(slot)}. Suspect its riser or cable"
        if not swap.slot.is_controlled(rule, faulty):
            words += ", unless this card has it too: it was not seen to be free of it before"
        return "slot", f"{words}."
    if card and with_card is False and slot is None and swap.partner_vanished:
        return "slot", (
            f"has left the card, now {_where(card)}, and the card that sat there does not appear. "
            "If you put that one in the faulty slot, suspect the slot's riser or cable."
        )
    if with_slot is False and (with_card is False or card is None):
        cure = "Reseating may have cured it" if card else "It may have left with the old card"
        return "gone", f"does not show now. {cure}; confirm that under load."
    controls = (swap.card.control, swap.slot.control)
    is_common = any(control and shows(rule, faulty, control) for control in controls)
    if is_common or not (card or slot):
        return None
    return "unclear", (
        f"cannot be placed yet. The card {_outcome(card, with_card, rule, faulty, 'is gone')}. "
        f"Its former slot {_outcome(slot, with_slot, rule, faulty, 'is empty')}. Swap it with a "
        "good card of its model, between like slots, and compare after a spell under load."
    )


def _outcome(now: Sight | None, found: bool | None, rule: str, faulty: Sight, absent: str) -> str:
    if now is None:
        return absent
    if found is False:
        what = "does not show it"
    elif now.state == "lost":
        what = "has fallen off the bus instead"
    elif shows(rule, faulty, now):
        what = "has such a fault, but of another size"
    else:
        what = "had no fair chance to show it"
    return f"{what}, as {_where(now)}"


def _without_identity(
    before: Symptoms, after: Symptoms, was: Endpoint, card: Endpoint
) -> Iterator[Change]:
    """Cards of one model look alike, so only the fault can be seen to move."""
    faulty = before.of(was)
    moved: defaultdict[Endpoint, list[str]] = defaultdict(list)
    for rule in _RULES:
        if rule not in faulty.faults or shows(rule, faulty, after.of(card)) is not False:
            continue
        fresh = [
            gpu
            for position, gpu in after.at.items()
            if position in before.at
            and _Trial(after.of(gpu), before.of(before.at[position])).result(rule, faulty)
        ]
        if len(fresh) == 1:
            moved[fresh[0]].append(rule)
    for gpu, rules in moved.items():
        message = (
            f"The fault ({listing(rules)}) has moved from {locate(after.machine, card)} "
            f"to {locate(after.machine, gpu)}. If you swapped those two, it followed the card, or "
            "the riser if that went with it. No UUID or serial was read to confirm it."
        )
        yield Change(kind="fault", devices=[gpu.address], message=message, new="moved")
