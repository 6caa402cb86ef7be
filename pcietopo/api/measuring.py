"""Holding predictions against measurements."""

import math
from collections.abc import Callable, Sequence

from pcietopo.api.machines import Topology, envelope_of
from pcietopo.errors import ProbeError, UsageError
from pcietopo.measure.readers import probe_run, read_runs
from pcietopo.measure.verify import judge
from pcietopo.model.measurement import Measurement, Run
from pcietopo.model.record import Missing
from pcietopo.model.results import VerifyReport
from pcietopo.sources.text import PathLike
from pcietopo.topology.gaps import DRIVER_GAP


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
    envelope = envelope_of(topo)
    if all(pair.peer_access is not None for run in runs for pair in run.pairs.values()):
        envelope["missing"] = [gap for gap in envelope["missing"] if DRIVER_GAP not in gap.what]
    envelope["missing"] += verdicts.missing
    return VerifyReport(pairs=verdicts.pairs, gpus=verdicts.gpus, **envelope)


def unmeasured(topo: Topology, error: ProbeError) -> VerifyReport:
    """What ``probe --json`` prints where it could not start."""
    envelope = envelope_of(topo)
    envelope["missing"].append(Missing(what=f"any measurement: {error}", remedy="mend that"))
    return VerifyReport(pairs=[], gpus=[], **envelope)
