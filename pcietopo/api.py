"""The public functions. Each command of the program is one call of these."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcietopo.errors import InputError, ProbeError, UsageError
from pcietopo.health.run import Policy, run_checks
from pcietopo.health.watch import Watch
from pcietopo.measure.readers import probe_run, read_runs
from pcietopo.measure.verify import judge
from pcietopo.model.assumptions import AssumeArgument, Assumptions
from pcietopo.model.measurement import Measurement, Run
from pcietopo.model.plans import FleetReport, PickReport, TrafficReport
from pcietopo.model.record import Missing
from pcietopo.model.reports import CheckReport, DiffReport, ExportReport, FixReport
from pcietopo.model.reports import WatchEvent as WatchEvent
from pcietopo.model.results import (
    ExplainReport,
    Gpu,
    MatrixReport,
    Pair,
    ShowReport,
    VerifyReport,
)
from pcietopo.model.snapshot import Snapshot
from pcietopo.plan.diff.compare import compare
from pcietopo.plan.fix import plan_fix
from pcietopo.rules.case import Case
from pcietopo.rules.hops import trace
from pcietopo.rules.predict import every_pair, predict_pair
from pcietopo.rules.routing import Routing
from pcietopo.sources import redact as redaction
from pcietopo.sources.inputs import read_example, read_inputs
from pcietopo.sources.live import is_of_this_machine, scan_live
from pcietopo.sources.rig_file import read_rig
from pcietopo.sources.sampler import Sampler
from pcietopo.sources.text import PathLike, display_name
from pcietopo.topology.gaps import DRIVER_GAP, find_gaps
from pcietopo.topology.machine import Machine
from pcietopo.topology.tree import build_tree

if TYPE_CHECKING:
    import networkx as nx


class Topology:
    """A machine's facts and what follows from them. ``scan``, ``load`` and ``example`` make one.

    To try a what-if without reading again: ``Topology(topo.snapshot, assume={"acs": "off"})``.
    ``expect`` is a rig file, whose labels and risers then show in every answer.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        *,
        assume: AssumeArgument | None = None,
        expect: PathLike | None = None,
    ) -> None:
        rig = None if expect is None else read_rig(expect)
        self._machine = Machine(snapshot, Assumptions.parse(assume), rig)
        self._folder: Path | None = None
        """The sysfs tree that it was read from, for ``watch``."""

    def __repr__(self) -> str:
        return f"<Topology: {len(self._machine.gpus)} GPUs, {len(self._machine.nodes)} functions>"

    @property
    def snapshot(self) -> Snapshot:
        """The facts as read, untouched by assumptions."""
        return self._machine.snapshot

    @property
    def gpus(self) -> list[Gpu]:
        """In PCI address order."""
        return list(self._machine.records)

    @property
    def virtual(self) -> bool | None:
        """Whether this is a guest; None where the input cannot tell."""
        return self._machine.virtual

    @property
    def missing(self) -> list[Missing]:
        """What could not be seen, and how to supply it."""
        return find_gaps(self._machine)

    @cached_property
    def graph(self) -> "nx.Graph[str]":
        """An undirected graph of the whole machine."""
        from pcietopo.topology.graph import build_graph

        return build_graph(self._machine)


def scan(
    *, assume: AssumeArgument | None = None, expect: PathLike | None = None, nvml: bool = True
) -> Topology:
    """Read this machine. ACS needs root; ``nvml=False`` leaves NVIDIA's driver alone."""
    Assumptions.parse(assume)  # Fail before the slow part.
    return Topology(scan_live(nvml), assume=assume, expect=expect)


def load(
    *paths: PathLike, assume: AssumeArgument | None = None, expect: PathLike | None = None
) -> Topology:
    """Read and merge files, archives or folders of any known format. ``-`` is standard input."""
    facts = read_inputs(paths)
    try:
        build_tree(facts.devices)
    except InputError as error:
        raise InputError(f"{' and '.join(map(display_name, paths))}: {error}") from error
    topo = Topology(facts, assume=assume, expect=expect)
    if len(paths) == 1 and Path(paths[0], "sys").is_dir():
        topo._folder = Path(paths[0])
    return topo


def example(
    name: str, *, assume: AssumeArgument | None = None, expect: PathLike | None = None
) -> Topology:
    """A bundled, modelled machine: switch-box, mining-rig, desktop or nvlink-server."""
    return Topology(read_example(name), assume=assume, expect=expect)


def predict(topo: Topology, src: int | str, dst: int | str) -> Pair:
    """How ``src``'s writes reach ``dst``. Each is an index, address, UUID or label, or a NIC."""
    return predict_pair(_routing(topo, src, dst))


def predict_all(topo: Topology, *, nics: bool = False) -> list[Pair]:
    """Every ordered pair of GPUs; with ``nics``, each GPU to and from each NIC as well."""
    return every_pair(topo._machine, nics)


def show(topo: Topology) -> ShowReport:
    """The GPUs, and the graph as node-link data."""
    import networkx as nx

    graph = nx.node_link_data(topo.graph, edges="edges")
    return ShowReport(virtual=topo.virtual, gpus=topo.gpus, graph=graph, **_envelope(topo))


def matrix(topo: Topology, *, nics: bool = False) -> MatrixReport:
    """``predict_all``, with the assumptions and gaps behind it."""
    return MatrixReport(pairs=predict_all(topo, nics=nics), **_envelope(topo))


def explain(topo: Topology, src: int | str, dst: int | str) -> ExplainReport:
    """``predict``, and the route hop by hop."""
    routing = _routing(topo, src, dst)
    return ExplainReport(pair=predict_pair(routing), hops=trace(routing), **_envelope(topo))


def snapshot(topo: Topology, *, redact: bool = False) -> Snapshot:
    """The facts, for ``to_json()``. ``redact`` replaces host name, UUIDs and serial numbers."""
    return redaction.redact(topo.snapshot) if redact else topo.snapshot


def probe(
    topo: Topology,
    *,
    gpus: Sequence[int | str] | None = None,
    host_only: bool = False,
    quick: bool = False,
    duration: float | None = None,
    force: bool = False,
    nvml: bool = True,
    progress: Callable[[float, str], None] | None = None,
) -> Measurement:
    """Load this machine's GPUs with copies, and measure them. ``verify`` judges the result.

    ``duration`` is in seconds, and soaks all host links at once instead of testing pairs.
    ``progress`` is called with the share that is done and words for what comes next.
    """
    from pcietopo.measure.probe.run import Options, run_probe

    if topo.snapshot.modelled:
        raise UsageError("a modelled machine cannot be probed: scan this one instead")
    if duration is not None and not 0 < duration < math.inf:
        raise UsageError(f"cannot soak for {duration} seconds: give a time above zero")
    if gpus is not None and (isinstance(gpus, str) or not gpus):
        raise UsageError(f"cannot probe the GPUs {gpus!r}: list at least one, such as 0 and 1")
    host_only = host_only or duration is not None
    report = progress or (lambda done, words: None)
    return run_probe(topo._machine, Options(gpus, host_only, quick, duration, force, nvml, report))


def verify(topo: Topology, *paths: PathLike | Measurement) -> VerifyReport:
    """Hold the predictions against results of ``probe``, or files of ours or of a benchmark."""
    if not paths:
        raise UsageError("nothing to verify: give a result of probe, or a benchmark's output")
    found = ([probe_run(p, "probe")] if isinstance(p, Measurement) else read_runs(p) for p in paths)
    return verify_runs(topo, [run for runs in found for run in runs])


def verify_runs(topo: Topology, runs: Sequence[Run]) -> VerifyReport:
    verdicts = judge(topo._machine, runs)
    envelope = _envelope(topo)
    if all(pair.peer_access is not None for run in runs for pair in run.pairs.values()):
        envelope["missing"] = [gap for gap in envelope["missing"] if DRIVER_GAP not in gap.what]
    envelope["missing"] += verdicts.missing
    return VerifyReport(pairs=verdicts.pairs, gpus=verdicts.gpus, **envelope)


def unmeasured(topo: Topology, error: ProbeError) -> VerifyReport:
    """What ``probe --json`` prints where it could not start."""
    envelope = _envelope(topo)
    envelope["missing"].append(Missing(what=f"any measurement: {error}", remedy="mend that"))
    return VerifyReport(pairs=[], gpus=[], **envelope)


def check(
    topo: Topology,
    *,
    expect: PathLike | None = None,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    fail_on: str = "error",
    require_complete: bool = False,
) -> CheckReport:
    """Health findings. ``expect`` is a rig file; ``only`` and ``skip`` take names of rules."""
    only, skip = ([names] if isinstance(names, str) else names for names in (only, skip))
    policy, machine = Policy(only, skip, fail_on, require_complete), topo._machine
    if expect is not None:
        machine = Machine(machine.snapshot, machine.assumptions, read_rig(expect))
    return CheckReport(**run_checks(machine, policy), **_envelope(topo))


def watch(
    topo: Topology,
    *,
    duration: float | None = None,
    interval: float = 1.0,
    fail_on: str = "error",
    nvml: bool = True,
) -> Watch:
    """Follow this machine's links, or those of the sysfs folder that ``topo`` was loaded from."""
    if topo._folder is None and not is_of_this_machine(topo.snapshot):
        raise UsageError("a saved machine does not change: watch this one, or a folder with sys/")
    if not all(
        0 < seconds < math.inf for seconds in (interval, 1 if duration is None else duration)
    ):
        raise UsageError("cannot watch: the duration and the interval must be above zero")
    sampler = Sampler(topo.snapshot, topo._folder, nvml)
    return Watch(topo._machine, sampler, _envelope(topo), duration, interval, fail_on)


def diff(old: Topology, new: Topology) -> DiffReport:
    """What changed. Idle speed and bus renumbering are no change."""
    envelope = _envelope(new)
    sides = (("the old reading", old.missing), ("the new reading", new.missing))
    envelope["missing"] = [
        gap
        if gap in old.missing and gap in new.missing
        else gap.model_copy(update={"what": f"in {side}, {gap.what}"})
        for side, gaps in sides
        for gap in gaps
    ]
    envelope["missing"] = list(dict.fromkeys(envelope["missing"]))
    return DiffReport(**compare(old._machine, new._machine), **envelope)


def fix(topo: Topology) -> FixReport:
    """The setpci commands and kernel option that make redirected pairs direct. Nothing is run."""
    return FixReport(**plan_fix(topo._machine), **_envelope(topo))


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
    from pcietopo.plan.traffic.flows import wanted_flows
    from pcietopo.plan.traffic.run import plan_traffic

    flows = [flows] if isinstance(flows, str) else flows
    wanted = wanted_flows(topo._machine, flows, pattern, gpus)
    return TrafficReport(**plan_traffic(topo._machine, wanted), **_envelope(topo))


def pick(topo: Topology, n: int, *, exclude: Sequence[int | str] = ()) -> PickReport:
    """The ``n`` GPUs whose best ring is fastest, and the variables that give them to a job."""
    from pcietopo.plan.pick.run import plan_pick

    exclude = [exclude] if isinstance(exclude, int | str) else exclude
    return PickReport(**plan_pick(topo._machine, n, exclude), **_envelope(topo))


def export(
    topo: Topology | None, kind: str, *, address_map: Mapping[int | str, str] | None = None
) -> ExportReport:
    """A file, in ``text``: rig, nccl, slurm, prometheus, ansible, graphml or schema.

    ``schema`` needs no machine. For ``nccl``, ``address_map`` gives devices' addresses in a guest.
    """
    from pcietopo.output.exports import EXPORTS, nccl, schema

    if kind not in (kinds := [*EXPORTS, "schema"]):
        raise UsageError(f"cannot export {kind!r}: choose from {', '.join(kinds)}")
    if address_map and kind != "nccl":
        raise UsageError(f"cannot export {kind} with an address map: that is for nccl")
    if kind == "schema":
        envelope: dict[str, Any] = {"modelled": False, "assumptions": {}, "missing": []}
        return ExportReport(kind=kind, text=schema.schema_text(), notes=[], **envelope)
    if topo is None:
        raise UsageError(f"cannot export {kind} of no machine: give a result of scan or load")
    machine = topo._machine
    text, notes = nccl.topology_xml(machine, address_map) if address_map else EXPORTS[kind](machine)
    return ExportReport(kind=kind, text=text, notes=notes, **_envelope(topo))


def fleet(
    *paths: PathLike,
    assume: AssumeArgument | None = None,
    expect: PathLike | None = None,
    progress: Callable[[float, str], None] | None = None,
) -> FleetReport:
    """Hosts grouped by layout, and how the odd ones differ. A path is a host, or a folder of them.

    ``expect`` gives labels. ``progress`` is called with the share that is done and the next host.
    """
    from pcietopo.plan.fleet.run import survey_fleet

    assumptions, rig = Assumptions.parse(assume), None if expect is None else read_rig(expect)
    found = survey_fleet(
        paths,
        lambda path: Machine(read_inputs([path]), assumptions, rig),
        progress or (lambda done, host: None),
    )
    return FleetReport(**found, assumptions=assumptions.given)


def to_dot(
    topo: Topology, *, all_devices: bool = False, traffic: TrafficReport | None = None
) -> str:
    """The diagram as Graphviz text, with the flows of ``traffic``. It needs no ``dot`` program."""
    from pcietopo.output.dot import diagram

    return diagram(topo._machine, topo.graph, all_devices, traffic)


def _routing(topo: Topology, src: int | str, dst: int | str) -> Routing:
    machine = topo._machine
    ends = machine.find(src, nics=True), machine.find(dst, nics=True)
    if ends[0] is ends[1]:
        raise UsageError(f"{src} and {dst} are both {machine.title(ends[0])}: name two devices")
    if not any(end.address in machine.gpus for end in ends):
        raise UsageError(f"{src} and {dst} are both NICs: one end must be a GPU")
    return Routing(Case(machine, *ends))


def _envelope(topo: Topology) -> dict[str, Any]:
    return {
        "modelled": topo.snapshot.modelled,
        "assumptions": topo._machine.assumptions.given,
        "missing": topo.missing,
    }
