"""From answers to decisions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pcietopo.api.machines import Topology, envelope_of, naming_inputs
from pcietopo.errors import UsageError
from pcietopo.model.assumptions import AssumeArgument, Assumptions
from pcietopo.model.plans import FleetReport, PickReport, TrafficReport
from pcietopo.model.reports import ExportReport
from pcietopo.output.exports import EXPORTS, KINDS, nccl, schema
from pcietopo.plan.fleet.run import survey_fleet
from pcietopo.plan.pick.run import plan_pick
from pcietopo.plan.traffic.flows import wanted_flows
from pcietopo.plan.traffic.run import plan_traffic
from pcietopo.sources.inputs import read_inputs
from pcietopo.sources.rig_file import read_rig
from pcietopo.sources.text import PathLike
from pcietopo.topology.machine import Machine


def traffic(
    topo: Topology,
    flows: Sequence[str | Sequence[int | str]] = (),
    *,
    pattern: str | None = None,
    gpus: Sequence[int | str] | None = None,
) -> TrafficReport:
    """Upper bounds for transfers that run at once. A flow is ``"0:2"``, or ``(0, "host")``.

    ``pattern`` is ring, all-to-all, to-host or from-host, over ``gpus`` or else over all.
    """
    flows = [flows] if isinstance(flows, str) else flows
    wanted = wanted_flows(topo._machine, flows, pattern, gpus)
    return TrafficReport(**plan_traffic(topo._machine, wanted), **envelope_of(topo))


def pick(topo: Topology, n: int, *, exclude: Sequence[int | str] = ()) -> PickReport:
    """The ``n`` GPUs whose best ring is fastest, and the variables that give them to a job."""
    exclude = [exclude] if isinstance(exclude, int | str) else exclude
    return PickReport(**plan_pick(topo._machine, n, exclude), **envelope_of(topo))


def export(
    topo: Topology | None, kind: str, *, address_map: Mapping[int | str, str] | None = None
) -> ExportReport:
    """A file, in ``text``: rig, nccl, slurm, prometheus, ansible, graphml or schema.

    ``schema`` needs no machine. For ``nccl``, ``address_map`` gives devices' addresses in a guest.
    """
    if kind not in KINDS:
        raise UsageError(f"cannot export {kind!r}: choose from {', '.join(KINDS)}")
    if address_map and kind != "nccl":
        raise UsageError(f"cannot export {kind} with an address map: that is for nccl")
    if kind == "schema":
        envelope: dict[str, Any] = {"modelled": False, "assumptions": {}, "missing": []}
        return ExportReport(kind=kind, text=schema.schema_text(), notes=[], **envelope)
    if topo is None:
        raise UsageError(f"cannot export {kind} of no machine: give a result of scan or load")
    machine = topo._machine
    text, notes = nccl.topology_xml(machine, address_map) if address_map else EXPORTS[kind](machine)
    return ExportReport(kind=kind, text=text, notes=notes, **envelope_of(topo))


def fleet(
    *paths: PathLike,
    assume: AssumeArgument | None = None,
    expect: PathLike | None = None,
    progress: Callable[[float, str], None] | None = None,
) -> FleetReport:
    """Hosts grouped by layout, and how the odd ones differ. A path is a host, or a folder of them.

    ``expect`` gives labels. ``progress`` is called with the share that is done and the next host.
    """
    assumptions, rig = Assumptions.parse(assume), None if expect is None else read_rig(expect)

    def read(path: str) -> Machine:
        with naming_inputs(path):
            return Machine(read_inputs([path]), assumptions, rig)

    found = survey_fleet(paths, read, progress or (lambda done, host: None))
    return FleetReport(**found, assumptions=assumptions.given)
