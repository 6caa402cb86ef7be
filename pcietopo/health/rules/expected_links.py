"""Holding links to the rig file."""

from pcietopo.health.engine import (
    IN_A_GUEST,
    NEEDS_ROOT,
    OR_EDIT,
    Outcomes,
    Problem,
    Unknown,
    check,
)
from pcietopo.health.rules.cards import active_nvlinks
from pcietopo.health.rules.errors import allowed_per_hour, span_tally
from pcietopo.health.rules.links import Span, may_be_idling_narrow, spans
from pcietopo.topology.machine import Machine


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
    for gpu in machine.present_gpus:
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
    advice = f"Reseat {span.part} or its riser, and see the slot's firmware settings. {OR_EDIT}"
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
    elif not span.is_slot and link.gen and link.gen < least:
        # A GPU slows its own link when idle. A switch seldom does.
        why = f"{span.name} is Gen{link.gen} now, below Gen{least}; check under load"
        yield Unknown(why, span.gpus)


def _error_demand(span: Span) -> Outcomes:
    limit, found = allowed_per_hour(span), span_tally(span)
    if limit is None:
        return
    is_within = found.is_within(limit)
    if is_within is False:
        what = f"{span.name} has had {found.words}; the rig file allows {limit:g} an hour"
        yield span.problem("error", what, f"Reseat {span.part}, or swap the riser or cable.")
    elif is_within is None or (span.is_slot and not found.is_counted):
        yield Unknown("its error rate could not be read", span.gpus)
