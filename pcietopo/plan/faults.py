"""After cards were swapped: did a fault follow the card, or stay with the slot?"""

from collections.abc import Iterator

from pcietopo.health.engine import CHECKS, Problem, Unknown
from pcietopo.health.places import listing, locate
from pcietopo.model.reports import Change
from pcietopo.plan.matching import Match
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint

_RULES = ("gpu-lost", "lanes-lost", "slow-link", "link-errors")


class _Health:
    """The faults of each card's own link. An uplink's are neither the card's nor the slot's."""

    def __init__(self, machine: Machine) -> None:
        self.at = {gpu.position: gpu for gpu in machine.gpus.values() if gpu.position}
        self.faults: dict[Endpoint, set[str]] = {gpu: set() for gpu in machine.gpus.values()}
        self.unjudged: dict[Endpoint, set[str]] = {gpu: set() for gpu in machine.gpus.values()}
        for rule in _RULES:
            for outcome in CHECKS[rule](machine):
                if isinstance(outcome, Unknown):
                    for gpu in outcome.gpus or machine.gpus.values():
                        self.unjudged[gpu].add(rule)
                elif _is_own_fault(outcome):
                    self.faults[outcome.gpus[0]].add(rule)


def _is_own_fault(problem: Problem) -> bool:
    is_fault = problem.severity != "info" and len(problem.gpus) == 1
    return is_fault and (not problem.others or problem.gpus[0].head.parent in problem.others)


def follow_faults(old: Machine, new: Machine, matches: list[Match]) -> Iterator[Change]:
    before, after = _Health(old), _Health(new)
    for match in matches:
        was, card = match.old, match.new
        if was is None or was.position is None or not before.faults[was]:
            continue
        if card is None or card.position != was.position:
            yield from _after_swap(new, before, after, was, card, match.by_identity)
        elif not match.by_identity:
            yield from _without_identity(new, before, after, was, card)
    for match in matches:
        was, card = match.old, match.new
        if was and card and was.position == card.position and not before.faults[was]:
            # The others show as a change of link or state.
            for rule in after.faults[card] & {"link-errors", "slow-link"} - before.unjudged[was]:
                message = f"{locate(new, card)} has a new fault: {rule}."
                yield Change(kind="fault", devices=[card.address], message=message, new=rule)


def _after_swap(
    new: Machine,
    before: _Health,
    after: _Health,
    was: Endpoint,
    card: Endpoint | None,
    is_sure: bool,
) -> Iterator[Change]:
    rules, successor = before.faults[was], after.at.get(was.position or "")
    fault = f"The fault ({listing(sorted(rules))})"
    # A place that had the fault anyway, or a card that brought its own, shows nothing.
    former = before.at.get(card.position or "") if card else None
    if former and before.faults[former]:
        return
    with_card = card is not None and bool(after.faults[card])
    with_slot = successor is not None and bool(after.faults[successor])
    present = [gpu for gpu in (card, successor) if gpu]
    if card and with_card and not with_slot:
        verdict, message = "card", f"followed the card, now {locate(new, card)}. Suspect the card."
    elif successor and with_slot and not with_card:
        place = locate(new, successor)
        verdict, message = "slot", f"stayed with the slot, now {place}. Suspect its riser or cable."
    elif with_card:
        verdict, message = "both", "shows with the card and in its former slot. Suspect both."
    elif not present or any(rules & after.unjudged[gpu] for gpu in present):
        return
    else:
        cure = "Reseating may have cured it" if card else "It may have left with the old card"
        verdict, message = "gone", f"does not show now. {cure}; confirm that under load."
    if card and not is_sure:
        message += " That holds if the card did move: it was not read by its UUID both times."
    devices = [gpu.address for gpu in present if after.faults[gpu] or verdict == "gone"]
    yield Change(kind="fault", devices=devices, message=f"{fault} {message}", new=verdict)


def _without_identity(
    new: Machine, before: _Health, after: _Health, was: Endpoint, card: Endpoint
) -> Iterator[Change]:
    """Cards of one model look alike, so only the fault can be seen to move."""
    fresh = [
        gpu
        for position, gpu in after.at.items()
        if after.faults[gpu] & before.faults[was]
        and position in before.at
        and not before.faults[before.at[position]]
    ]
    if len(fresh) == 1 and not after.faults[card]:
        message = (
            f"The fault ({listing(sorted(before.faults[was]))}) has moved from {locate(new, card)} "
            f"to {locate(new, fresh[0])}. If you swapped those two, it followed the card, or the "
            "riser if that went with it. No UUID or serial was read to confirm it."
        )
        yield Change(kind="fault", devices=[fresh[0].address], message=message, new="moved")
