"""A commented rig file from a good machine. It asks only for what could be read."""

import json
import textwrap
from collections.abc import Iterator
from itertools import permutations

from pcietopo.errors import UsageError
from pcietopo.health.cards import active_nvlinks
from pcietopo.health.errors import span_tally
from pcietopo.health.links import spans
from pcietopo.health.places import locate, seat
from pcietopo.model.rig import RIG_VERSION
from pcietopo.output.escape import printable
from pcietopo.rules.case import Case
from pcietopo.rules.diversions import switch_mates
from pcietopo.rules.predict import predict_pair
from pcietopo.rules.routing import Routing
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint

_USUAL_ERROR_LIMIT = 1


def rig_text(machine: Machine) -> tuple[str, list[str]]:
    """The file, and notes on what it leaves out or takes on trust."""
    if not machine.gpus:
        raise UsageError("no GPU was seen, so there is no rig to describe. See `pcietopo show`")
    notes: list[str] = []
    lines = [
        *_comment(
            "What this machine should be: `pcietopo check --expect FILE` holds it to that. Every "
            "key is optional, but a [[gpu]] needs its position. A key of a [[gpu]] that is put up "
            "here applies to every GPU."
        ),
        f"version = {RIG_VERSION}",
        f"gpus = {len(machine.gpus)}",
        *_routes(machine, notes),
        *_error_limit(machine, notes),
    ]
    if machine.virtual or any(gpu.position is None for gpu in machine.gpus.values()):
        notes.append("The real tree was not seen, so the file has no positions or links.")
        lines += _models(machine, list(machine.gpus.values()))
    else:
        lines += ["", *_comment(_GUIDE)]
        groups = _direct_groups(machine)
        for gpu in machine.gpus.values():
            lines += ["", *_place(machine, gpu, groups.get(gpu), notes)]
    return "\n".join(lines) + "\n", notes


_GUIDE = (
    "A position is the path from the root port, and survives bus renumbering. Give each a label "
    'that you would find it by, such as "top shelf, 3rd". A riser is "x1", "x4" or "x16", and is '
    "then no fault. GPUs of one direct_group must reach each other inside their switch."
)


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(printable(text), 78)]


def _quoted(text: str) -> str:
    """JSON's escapes are TOML's too, but for one character."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _routes(machine: Machine, notes: list[str]) -> list[str]:
    cases = (Case(machine, *ends) for ends in permutations(machine.gpus.values(), 2))
    pairs = [predict_pair(Routing(case)) for case in cases]
    routes = sorted({pair.route for pair in pairs} - {"blocked"})
    if any(pair.confidence != "certain" for pair in pairs):
        notes.append("Routes are left out: they rest on facts that were not read.")
        return []
    return ["", "# Every pair must take one of these.", f"routes = {json.dumps(routes)}"] * bool(
        routes
    )


def _error_limit(machine: Machine, notes: list[str]) -> list[str]:
    tallies = [(span, span_tally(span)) for span in spans(machine)]
    counted = all(found.is_counted for span, found in tallies if span.is_slot)
    if machine.virtual or not counted or not machine.snapshot.host.uptime_s:
        notes.append("The error rate is left out: no counts were read.")
        return []
    worst = max((found.per_hour or 0 for _, found in tallies), default=0)
    if worst > _USUAL_ERROR_LIMIT:
        notes.append(f"A link has {worst:.3g} errors an hour, which the file does not allow.")
    return ["", "# On any one link, since boot.", f"max_errors_per_hour = {_USUAL_ERROR_LIMIT}"]


def _models(machine: Machine, gpus: list[Endpoint]) -> list[str]:
    """By id, since names differ from one database to the next."""
    if not all(gpu.node.device.device_id for gpu in gpus):
        return []
    names = {gpu.node.device.ids: machine.record(gpu).name for gpu in gpus}
    value = _quoted(*names) if len(names) == 1 else json.dumps(list(names))
    return [f"model = {value}  # {printable(', '.join(names.values()))}"]


def _direct_groups(machine: Machine) -> dict[Endpoint, int]:
    mates = (routing for routing in switch_mates(machine) if routing.case.between_gpus)
    direct = {r.case.ends for r in mates if r.wiring.value == "direct" and not r.translating}
    groups: list[list[Endpoint]] = []
    for gpu in machine.gpus.values():
        fitting = (g for g in groups if all({(gpu, o), (o, gpu)} <= direct for o in g))
        if group := next(fitting, None):
            group.append(gpu)
        else:
            groups.append([gpu])
    several = (group for group in groups if len(group) > 1)
    return {gpu: number for number, group in enumerate(several, start=1) for gpu in group}


def _place(machine: Machine, gpu: Endpoint, group: int | None, notes: list[str]) -> Iterator[str]:
    label, where = machine.labels.get(gpu.address), seat(machine, gpu.head.parent)
    yield from _comment(
        ", ".join(filter(None, [f"{machine.title(gpu)} at {gpu.node.short}", where]))
    )
    yield "[[gpu]]"
    yield f"position = {_quoted(gpu.position or '')}"
    yield f"label = {_quoted(label)}" if label else '# label = ""'
    yield from _models(machine, [gpu])
    if machine.state(gpu) in ("lost", "asleep"):
        notes.append(f"{locate(machine, gpu)} is {machine.state(gpu)}, so its link is left out.")
        return
    yield from _link(machine, gpu, notes)
    if group:
        yield f"direct_group = {group}"
    if nvlinks := active_nvlinks(machine, gpu):
        yield f"min_nvlinks = {nvlinks}"


def _link(machine: Machine, gpu: Endpoint, notes: list[str]) -> Iterator[str]:
    link, declared = gpu.link, machine.declared_risers.get(gpu.address)
    unused = link.both_ends_read and (link.width or 0) < (link.top_width or 0)
    doubt = f"  # Of x{link.top_width}. If that is not meant, lanes are lost."
    if unused and not declared:
        notes.append(
            f"{locate(machine, gpu)} runs at x{link.width} of x{link.top_width}. The file accepts "
            "that: edit it unless a riser or split slot is the cause."
        )
    if declared or (unused and link.width in (1, 4)):
        yield f'riser = "x{declared or link.width}"{"" if declared else doubt}'
    if link.width:
        yield f"min_width = {link.width}{doubt if unused and link.width not in (1, 4) else ''}"
    if link.both_ends_read and link.best_gen:
        yield f"min_gen = {link.best_gen}"
    uplinks = [one for one in gpu.uplinks if one.medium == "pcie"]
    if any(one.both_ends_read and (one.width or 0) < (one.top_width or 0) for one in uplinks):
        notes.append(
            f"An uplink of {locate(machine, gpu)} has unused lanes. The file accepts that."
        )
        yield f"uplink_width = {min(one.width or 1 for one in uplinks)}"
