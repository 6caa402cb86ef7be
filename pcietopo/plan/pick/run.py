"""The best N GPUs, why, and what the next best set loses."""

from collections.abc import Sequence
from typing import Any

from pcietopo.errors import UsageError
from pcietopo.health.places import by_index
from pcietopo.model.address import shorten_addresses
from pcietopo.model.plans import Choice
from pcietopo.plan.pick.environment import local_cpus, nearest_nics, variables
from pcietopo.plan.pick.table import make_search, route_rank
from pcietopo.plan.traffic.flows import Ends
from pcietopo.plan.traffic.run import doubts, run_flows
from pcietopo.rules.case import Case
from pcietopo.rules.routing import Routing
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint

# The table of pairs grows with the square of this.
_MOST_CANDIDATES = 128


def plan_pick(machine: Machine, count: int, exclude: Sequence[int | str]) -> dict[str, Any]:
    """The fields of a ``PickReport``."""
    candidates = _candidates(machine, count, exclude)
    rings, is_exhaustive = _best_two(machine, candidates, count)
    best, second = _choice(machine, rings[0]), _choice(machine, rings[1]) if rings[1:] else None
    gpus = [machine.gpus[address] for address in best.gpus]
    flows = _flows(rings[0])
    notes = list(doubts(machine, flows, run_flows(machine, flows)[0]))
    if len({gpu.node.device.ids for gpu in gpus}) > 1:
        notes.append("They are not all of one model. Only links were weighed; --exclude helps.")
    if not is_exhaustive:
        notes.append("With so many GPUs not every ring was tried, so a better set may exist.")
    return dict(best) | {
        "env": variables(machine, gpus, notes),
        "cpus": local_cpus(machine, gpus),
        "nics": nearest_nics(machine, gpus),
        "reason": _reason(best),
        "runner_up": second,
        "runner_up_loses": _loss(best, second) if second else None,
        "exhaustive": is_exhaustive,
        "notes": notes,
    }


def _candidates(machine: Machine, count: int, exclude: Sequence[int | str]) -> list[Endpoint]:
    excluded = set(map(machine.find, exclude))
    lost = [gpu for gpu in machine.gpus.values() if machine.state(gpu) == "lost"]
    left = [gpu for gpu in machine.gpus.values() if gpu not in excluded and gpu not in lost]
    if len(left) > _MOST_CANDIDATES:
        raise UsageError(f"cannot pick among over {_MOST_CANDIDATES} GPUs: --exclude some")
    if isinstance(count, int) and 1 <= count <= len(left):
        return left
    without = f", without {by_index(machine, [*excluded, *lost])}" if excluded or lost else ""
    remedy = f"give a number from 1 to {len(left)}" if left else "there is none to pick from"
    raise UsageError(f"cannot pick {count} GPUs: {remedy}{without}")


def _best_two(
    machine: Machine, gpus: list[Endpoint], count: int
) -> tuple[list[list[Endpoint]], bool]:
    if count == 1:
        fastest = sorted(gpus, key=lambda gpu: -(machine.record(gpu).host_ceiling_gbs or 0))
        return [[gpu] for gpu in fastest[:2]], True
    search = make_search(machine, gpus, count)
    best = search.best(range(len(gpus)))
    if best is None:
        raise UsageError(
            f"cannot pick {count} GPUs: blocked routes leave no ring. `pcietopo check` says why"
        )
    is_exhaustive = search.is_exhaustive
    second = search.best([gpu for gpu in range(len(gpus)) if gpu not in best.order])
    rings = sorted(filter(None, [best, second]), key=search.merit, reverse=True)
    return [[gpus[number] for number in ring.order] for ring in rings], is_exhaustive


def _flows(ring: list[Endpoint]) -> list[Ends]:
    if len(ring) == 1:
        return [(ring[0], None), (None, ring[0])]
    onward = list(zip(ring, ring[1:] + ring[:1], strict=True))
    return list(dict.fromkeys([*onward, *((dst, src) for src, dst in onward)]))


def _choice(machine: Machine, ring: list[Endpoint]) -> Choice:
    wanted = _flows(ring)
    outcome, cases = run_flows(machine, wanted)
    flows = cases.get("via-cpu", outcome).flows
    slowest = min(flows, key=lambda flow: flow.ceiling_gbs or 0)
    routings = (Routing(Case(machine, src, dst)) for src, dst in wanted if src and dst)
    worst = max(routings, key=route_rank, default=None)
    numa = [machine.sockets.numa_node(gpu.node) for gpu in ring]
    return Choice(
        gpus=sorted((gpu.address for gpu in ring), key=machine.index_of.__getitem__),
        ring=[gpu.address for gpu in ring],
        ceiling_gbs=slowest.ceiling_gbs,
        bottleneck=slowest.bottleneck,
        route=worst.route if worst else None,
        numa_nodes=None if None in numa else sorted({n for n in numa if n is not None}),
    )


def _reason(best: Choice) -> str:
    limit = shorten_addresses(best.bottleneck or "")
    if best.ceiling_gbs is None:
        if best.route in ("unknown", None):
            return "Neither rates nor routes are known, so little speaks for this choice."
        return f"Rates are not known, so it is chosen by route: {best.route} at worst."
    if best.route is None:
        return f"Its copies to and from the host get up to {best.ceiling_gbs:.3g} GB/s."
    route = "taken as via-cpu, since it is unknown" if best.route == "unknown" else best.route
    return (
        f"With its ring running both ways, the slowest flow gets up to {best.ceiling_gbs:.3g} "
        f"GB/s, held by {limit}. Its worst route is {route}."
    )


def _loss(best: Choice, second: Choice) -> str:
    if best.ceiling_gbs and not second.ceiling_gbs:
        return "Its rate is not known."
    if best.ceiling_gbs and second.ceiling_gbs and second.ceiling_gbs < best.ceiling_gbs:
        return (
            f"Its slowest flow gets {second.ceiling_gbs:.3g} GB/s, "
            f"{1 - second.ceiling_gbs / best.ceiling_gbs:.0%} less, held by "
            f"{shorten_addresses(second.bottleneck or '')}."
        )
    if second.route != best.route:
        return f"Its worst route is {second.route}."
    if best.numa_nodes and len(second.numa_nodes or ()) > len(best.numa_nodes):
        return f"It spans {len(second.numa_nodes or ())} NUMA nodes."
    return "It is as good." if best.ceiling_gbs else "It may be as good."
