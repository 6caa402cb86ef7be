"""Holding a machine to its rig file."""

from pcietopo.hardware.model_names import is_model
from pcietopo.health.engine import (
    IN_A_GUEST,
    NEEDS_ROOT,
    OR_EDIT,
    Outcomes,
    Problem,
    Unknown,
    check,
    present_gpus,
)
from pcietopo.health.rules.cards import active_nvlinks
from pcietopo.health.rules.errors import allowed_per_hour, span_tally
from pcietopo.health.rules.links import Span, may_be_idling_narrow, spans
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint
from pcietopo.topology.places import locate, seat

RIG_RULES = ("gpu-missing", "gpu-unexpected", "wrong-model", "below-expected", "wrong-route")

_LINK_KEYS = {"min_width", "min_gen", "uplink_width", "min_nvlinks", "max_errors_per_hour"}


def demanded_rules(machine: Machine) -> set[str]:
    """The rules to which the rig file gives something to check on this machine."""
    rig, gpus = machine.rig, machine.gpus.values()
    keys = {key for asked in machine.demands.values() for key in asked.model_fields_set}
    places = filter(None, (rig.place(gpu.position) for gpu in gpus))
    groups = [place.direct_group for place in places if place.direct_group is not None]
    is_demanded = {
        "gpu-missing": rig.gpus is not None or rig.gpu,
        "gpu-unexpected": rig.gpus is not None,
        "wrong-model": "model" in keys,
        "below-expected": keys & _LINK_KEYS or rig.uplink,
        "wrong-route": (rig.routes and len(gpus) > 1) or len(set(groups)) < len(groups),
    }
    return {rule for rule in RIG_RULES if is_demanded[rule]}


def mistaken_positions(machine: Machine) -> dict[str, Endpoint]:
    """Where the rig file gives a GPU's address, or its port, in place of its position."""
    listed = {place.position for place in machine.rig.gpu}
    found: dict[str, Endpoint] = {}
    for gpu in machine.gpus.values():
        if gpu.position is None or gpu.position in listed:
            continue
        nodes = filter(None, [gpu.node, gpu.head, gpu.head.parent])
        names = {name for node in nodes for name in (node.address, node.position) if name}
        found |= dict.fromkeys(sorted(names & listed), gpu)
    return found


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
    mistaken = mistaken_positions(machine)
    for given, gpu in mistaken.items():
        relation = "at" if given in (gpu.address, gpu.head.address) else "on"
        yield Unknown(
            f"the rig file's {given} is not the position of a card. {locate(machine, gpu)} sits "
            f'{relation} that address: write position = "{gpu.position}"'
        )
    taken = {gpu.position for gpu in machine.gpus.values()} | mistaken.keys()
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
    meant = mistaken_positions(machine).values()
    strangers = [gpu for gpu in strangers if gpu not in meant]
    if strangers and len(rig.gpu) == rig.gpus:
        for gpu in strangers:
            yield Problem("warning", [gpu], f"the rig file has no position {gpu.position}", OR_EDIT)
    elif len(machine.gpus) > rig.gpus:
        what = f"the machine has {len(machine.gpus)} GPUs, and should have {rig.gpus}"
        yield Problem("warning", (), what, OR_EDIT)


@check
def wrong_model(machine: Machine) -> Outcomes:
    """A GPU is none of the models that the rig file names for it."""
    for gpu in machine.gpus.values():
        wanted, record = machine.demands[gpu.address].model, machine.record(gpu)
        driver = machine.driver.get(gpu.address)
        driver_name = driver.name if driver else None
        answers = {is_model(model, gpu.node.device, driver_name) for model in wanted or ()}
        if wanted is None or True in answers:
            continue
        if None in answers:
            why = f"all that is known is {record.name}, which may not be {' or '.join(wanted)}"
            if gpu.node.device.device_id:
                why += f'. Its ids can be checked: model = "{gpu.node.device.ids}"'
            yield Unknown(why, [gpu])
        else:
            what = f"it is {record.name} ({gpu.node.device.ids}), not {' or '.join(wanted)}"
            yield Problem("error", [gpu], what, OR_EDIT)


@check
def below_expected(machine: Machine) -> Outcomes:
    """A link is narrower, slower or noisier than the rig file allows, or NVLinks are too few."""
    unmatched = list(machine.rig.uplink)
    for span in spans(machine):
        width, gen = _least_shape(span)
        if span.listed_uplink in unmatched:
            unmatched.remove(span.listed_uplink)
        outcomes = [*_width_demand(span, width), *_gen_demand(span, gen), *_error_demand(span)]
        if machine.virtual and (width or gen or outcomes):
            outcomes = [Unknown(IN_A_GUEST)]
        yield from outcomes
    for uplink in unmatched:
        yield Unknown(f"no working GPU was seen below the [[uplink]] at {uplink.position}")
    for gpu in present_gpus(machine):
        least, active = machine.demands[gpu.address].min_nvlinks, active_nvlinks(machine, gpu)
        if least and active is None:
            yield Unknown("NVIDIA's driver was not asked for its NVLinks", [gpu])
        elif least and active is not None and active < least:
            what = f"{active} NVLinks are active, and at least {least} should be"
            yield Problem(
                "error", [gpu], what, "Reseat the bridges, or see the fabric manager's log."
            )


def _least_shape(span: Span) -> tuple[int | None, int | None]:
    """The lanes and the generation that are asked of this link."""
    demands = [span.machine.demands[gpu.address] for gpu in span.gpus]
    if span.is_slot:
        return demands[0].min_width, demands[0].min_gen
    if span.link.medium != "pcie":
        return None, None
    width = max(asked.uplink_width or 0 for asked in demands)
    listed = span.listed_uplink
    return (listed.min_width or width, listed.min_gen) if listed else (width, None)


def _shortfall(span: Span, what: str) -> Problem:
    part = "card or riser" if span.is_slot else "board or cable"
    advice = f"Reseat the {part}, and look at the firmware's settings for the slot. {OR_EDIT}"
    return span.problem("error", f"{span.name} is {what}", advice)


def _width_demand(span: Span, least: int | None) -> Outcomes:
    machine, link, gpu = span.machine, span.link, span.gpus[0]
    if not least:
        return
    may_idle = span.is_slot and may_be_idling_narrow(machine, gpu)
    if not link.width or (span.is_slot and machine.state(gpu) == "asleep"):
        yield Unknown(f"the width of {span.name} was not read; {NEEDS_ROOT}", span.gpus)
    elif may_idle and link.width < least <= (link.top_width or 0):
        yield Unknown(f"it is x{link.width} now, but narrows when idle; check under load", [gpu])
    elif link.width < least:
        yield _shortfall(span, f"x{link.width}, below x{least}")


def _gen_demand(span: Span, least: int | None) -> Outcomes:
    if not least:
        return
    link = span.link
    gen, how = (link.gen, "under load") if span.is_busy else (link.best_gen, "at best")
    if gen and gen < least:
        yield _shortfall(span, f"Gen{gen} {how}, below Gen{least}")
    elif not gen or not (link.both_ends_read or (link.gen or 0) >= least):
        why = f"the top speed of {span.name} was not read at both ends; {NEEDS_ROOT}"
        yield Unknown(why, span.gpus)


def _error_demand(span: Span) -> Outcomes:
    limit, found = allowed_per_hour(span), span_tally(span)
    if limit is None:
        return
    is_within = found.is_within(limit)
    if is_within is False:
        what = f"{span.name} has had {found.words}; the rig file allows {limit:g} an hour"
        yield span.problem("error", what, "Reseat the card, or swap the riser or cable.")
    elif is_within is None or (span.is_slot and not found.is_counted):
        yield Unknown("its error rate could not be read", span.gpus)
