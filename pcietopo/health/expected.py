"""Holding a machine to its rig file."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pcietopo.hardware.gpu_models import find_model
from pcietopo.health.cards import active_nvlinks
from pcietopo.health.engine import (
    IN_A_GUEST,
    NEEDS_ROOT,
    Outcomes,
    Problem,
    Unknown,
    check,
    present_gpus,
)
from pcietopo.health.errors import allowed_per_hour, span_tally
from pcietopo.health.links import Span, may_be_idling_narrow, spans
from pcietopo.health.places import pair_listing, seat
from pcietopo.rules.case import Case
from pcietopo.rules.fabric import links_unread
from pcietopo.rules.routing import Routing
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint

RIG_RULES = ("gpu-missing", "gpu-unexpected", "wrong-model", "below-expected", "wrong-route")

# "RTX 3090" does not mean a 3090 Ti.
_VARIANTS = frozenset({"ti", "super", "xt", "xtx", "gre", "ada"})
_OR_EDIT = "If this is intended, change the rig file."


def _unplaced(machine: Machine) -> list[Endpoint]:
    return [gpu for gpu in machine.gpus.values() if gpu.position is None]


@check
def gpu_missing(machine: Machine) -> Outcomes:
    """There are fewer GPUs than the rig file says, or one of its positions is empty."""
    rig = machine.rig
    if rig.gpus is None and not rig.gpu:
        return
    if not machine.gpus and not any(d.vendor_id or d.name for d in machine.snapshot.devices):
        yield Unknown("the input shows no named PCI device, so GPUs cannot be counted")
        return
    taken = {gpu.position for gpu in machine.gpus.values()}
    empty = [place for place in rig.gpu if place.position not in taken]
    if empty and (unplaced := _unplaced(machine)):
        yield Unknown("the input does not show its position", unplaced)
        empty = []
    advice = (
        "Check its power and riser. A card that works in the slot but not on a riser often "
        "appears once the firmware holds that slot to a lower generation."
    )
    ports = (
        {node.position: node for node in machine.nodes.values() if node.is_port} if empty else {}
    )
    for place in empty:
        port = ports.get(place.position.rpartition("/")[0])
        known = [f'"{place.label}"' if place.label else None, seat(machine, port)]
        where = ", ".join(filter(None, [*known, f"position {place.position}"]))
        what = f"no GPU is at {where}" + ("" if port else ", and its port is gone too")
        yield Problem("error", (), what, advice, [port] if port else ())
    if len(machine.gpus) + len(empty) < (rig.gpus or 0):
        what = f"the machine has {len(machine.gpus)} GPUs, and should have {rig.gpus}"
        hint = " `pcietopo export rig` on a good day lets this name the place." * (not rig.gpu)
        yield Problem("error", (), what, advice + hint)


@check
def gpu_unexpected(machine: Machine) -> Outcomes:
    """There are more GPUs than the rig file says, or one sits where it lists none."""
    rig = machine.rig
    if rig.gpus is None:
        return
    strangers = [g for g in machine.gpus.values() if g.position and not rig.place(g.position)]
    if strangers and len(rig.gpu) == rig.gpus:
        for gpu in strangers:
            yield Problem(
                "warning", [gpu], f"the rig file has no position {gpu.position}", _OR_EDIT
            )
    elif len(machine.gpus) > rig.gpus:
        what = f"the machine has {len(machine.gpus)} GPUs, and should have {rig.gpus}"
        yield Problem("warning", (), what, _OR_EDIT)


@check
def wrong_model(machine: Machine) -> Outcomes:
    """A GPU is none of the models that the rig file names for it."""
    for gpu in machine.gpus.values():
        wanted, record = machine.demands[gpu.address].model, machine.record(gpu)
        answers = {_is_model(machine, gpu, model) for model in wanted or ()}
        if wanted is None or True in answers:
            continue
        if None in answers:
            yield Unknown("its model could not be told in the form that the rig file uses", [gpu])
        else:
            what = f"it is {record.name} ({gpu.node.device.ids}), not {' or '.join(wanted)}"
            yield Problem("error", [gpu], what, _OR_EDIT)


def _is_model(machine: Machine, gpu: Endpoint, wanted: str) -> bool | None:
    device, model = gpu.node.device, find_model(gpu.node.device)
    if re.fullmatch("[0-9a-f]{4}:[0-9a-f]{4}", ids := wanted.strip().lower()):
        return device.ids == ids if device.device_id else None
    shown = machine.record(gpu).name
    # A database that is older than the card gives its ids, or its chip alone.
    if device.ids in shown or re.fullmatch(r"NVIDIA (G[A-Z]|TU|AD)[12]0[0-9][A-Z]*", shown):
        return None
    asked = _words(wanted) - {"nvidia", "amd", "geforce", "radeon"}
    for have in map(_words, filter(None, [shown, model.name if model else None])):
        # One id can stand for several products, as in "RX 7900 XT/7900 XTX".
        if asked <= have and ("/" in shown or not (have - asked) & _VARIANTS):
            return True
    return False


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=rtx)(?=\d)|(?<=gtx)(?=\d)|(?<=\d)(?=ti\b|xtx?\b)", " ", name.lower())
    return set(re.findall("[a-z0-9]+", spaced))


@check
def below_expected(machine: Machine) -> Outcomes:
    """A link is narrower, slower or noisier than the rig file allows, or NVLinks are too few."""
    for span in spans(machine):
        outcomes = [*_slot_demands(span)] if span.is_slot else [*_uplink_demands(span)]
        outcomes += _error_demand(span)
        asked = machine.demands[span.gpus[0].address]
        if machine.virtual and (asked.min_width or asked.min_gen or outcomes):
            outcomes = [Unknown(IN_A_GUEST)]
        yield from outcomes
    for gpu in present_gpus(machine):
        least, active = machine.demands[gpu.address].min_nvlinks, active_nvlinks(machine, gpu)
        if least and active is None:
            yield Unknown("NVIDIA's driver was not asked for its NVLinks", [gpu])
        elif least and active is not None and active < least:
            what = f"{active} NVLinks are active, and at least {least} should be"
            yield Problem(
                "error", [gpu], what, "Reseat the bridges, or see the fabric manager's log."
            )


def _slot_demands(span: Span) -> Outcomes:
    machine, link, gpu = span.machine, span.link, span.gpus[0]
    asked = machine.demands[gpu.address]
    advice = (
        f"Reseat the card or riser, and look at the firmware's settings for the slot. {_OR_EDIT}"
    )
    is_asleep = machine.state(gpu) == "asleep"
    if least := asked.min_width:
        could_widen = (link.top_width or 0) >= least and may_be_idling_narrow(machine, gpu)
        if not link.width or is_asleep:
            yield Unknown(f"the link's width was not read; {NEEDS_ROOT}", [gpu])
        elif link.width < least and could_widen:
            yield Unknown(
                f"it is x{link.width} now, but narrows when idle; check under load", [gpu]
            )
        elif link.width < least:
            yield span.problem("error", f"the link is x{link.width}, below x{least}", advice)
    if least := asked.min_gen:
        gen = link.gen if span.is_busy else link.best_gen
        if gen and gen < least:
            how = "under load" if span.is_busy else "at best"
            yield span.problem("error", f"the link is Gen{gen} {how}, below Gen{least}", advice)
        elif not gen or not (link.both_ends_read or (link.gen or 0) >= least):
            yield Unknown(f"the link's top speed was not read at both ends; {NEEDS_ROOT}", [gpu])


def _uplink_demands(span: Span) -> Outcomes:
    least = max(span.machine.demands[gpu.address].uplink_width or 0 for gpu in span.gpus)
    if least and span.link.medium == "pcie" and not span.link.width:
        yield span.unread
    elif span.link.medium == "pcie" and (span.link.width or 0) < least:
        what = f"{span.name} is x{span.link.width}, below x{least}"
        yield span.problem("error", what, f"Reseat the board or cable. {_OR_EDIT}")


def _error_demand(span: Span) -> Outcomes:
    limit, found = allowed_per_hour(span), span_tally(span)
    if limit is None:
        return
    rate = found.per_hour
    if found.total and (limit == 0 or (rate or 0) > limit):
        what = f"{span.name} has had {found.words}; the rig file allows {limit:g} an hour"
        yield span.problem("error", what, "Reseat the card, or swap the riser or cable.")
    elif (span.is_slot and not found.is_counted) or (found.total and rate is None):
        yield Unknown("its error rate could not be read", span.gpus)


@check
def wrong_route(machine: Machine) -> Outcomes:
    """A pair takes a route that the rig file does not list, or a direct group is not direct."""
    wrong: defaultdict[str, list[Case]] = defaultdict(list)
    for case, allowed, in_group in _demanded_pairs(machine):
        routing = Routing(case)
        verdicts = [_judge_route(routing, allowed)] if allowed else []
        verdicts += [_judge_wiring(routing)] if in_group else []
        if fault := next(filter(None, verdicts), None):
            wrong[fault].append(case)
        elif None in verdicts:
            yield Unknown("a route rests on ACS or a driver's answer that was not read", case.ends)
    for fault, cases in wrong.items():
        ends = {end for case in cases for end in case.ends}
        shown = pair_listing(machine, [case.ends for case in cases])
        first = " ".join(str(machine.index_of[end.address]) for end in cases[0].ends)
        advice = f"`pcietopo explain {first}` says why. {_OR_EDIT}"
        gpus = [gpu for gpu in machine.gpus.values() if gpu in ends]
        yield Problem("error", gpus, f"{fault}, for {shown}", advice)


def _demanded_pairs(machine: Machine) -> Iterator[tuple[Case, Sequence[str] | None, bool]]:
    places = {gpu: machine.rig.place(gpu.position) for gpu in present_gpus(machine)}
    groups = {gpu: place.direct_group if place else None for gpu, place in places.items()}
    for src, group in groups.items():
        for dst in groups if machine.rig.routes or group is not None else ():
            in_group = group is not None and group == groups[dst]
            if src is not dst and (machine.rig.routes or in_group):
                yield Case(machine, src, dst), machine.rig.routes, in_group


def _judge_route(routing: Routing, allowed: Sequence[str]) -> str | None:
    """Words for the fault; empty if there is none, and None if that cannot be told."""
    if routing.route in allowed:
        return ""
    possible = {"nvlink", "xgmi"} if links_unread(routing.case) else set()
    if routing.stated is None:
        wired = {"direct": {"direct"}, "unknown": {"direct", "via-cpu"}}
        possible |= {"staged", *wired.get(routing.wiring.value, {"via-cpu"})}
        possible -= {"direct"} if routing.translating else set()
    if routing.route == "unknown" or possible & set(allowed):
        return None
    return f"the route is {routing.route}, not {' or '.join(allowed)}"


def _judge_wiring(routing: Routing) -> str | None:
    wiring = routing.wiring.value
    if wiring == "direct":
        return "a translating IOMMU keeps them from being direct" if routing.translating else ""
    return None if wiring == "unknown" else f"PCIe writes are {wiring}, not direct"
