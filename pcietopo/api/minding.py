"""Looking after a rig."""

import math
from collections.abc import Sequence

from pcietopo.api.machines import Topology, envelope_of
from pcietopo.errors import UsageError
from pcietopo.health.run import Policy, run_checks
from pcietopo.health.watching.run import Watch
from pcietopo.model.reports import CheckReport, DiffReport, FixReport
from pcietopo.plan.diff.compare import compare
from pcietopo.plan.fix import plan_fix
from pcietopo.sources.rig_file import read_rig
from pcietopo.sources.system.live import is_of_this_machine
from pcietopo.sources.system.sampler import Sampler
from pcietopo.sources.text import PathLike
from pcietopo.topology.machine import Machine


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
    return CheckReport(**run_checks(machine, policy), **envelope_of(topo))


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
    return Watch(topo._machine, sampler, envelope_of(topo), duration, interval, fail_on)


def diff(old: Topology, new: Topology) -> DiffReport:
    """What changed. Idle speed and bus renumbering are no change."""
    envelope = envelope_of(new)
    before, after = old.missing, envelope["missing"]
    sides = (("the old reading", before), ("the new reading", after))
    envelope["missing"] = [
        gap
        if gap in before and gap in after
        else gap.model_copy(update={"what": f"in {side}, {gap.what}"})
        for side, gaps in sides
        for gap in gaps
    ]
    envelope["missing"] = list(dict.fromkeys(envelope["missing"]))
    return DiffReport(**compare(old._machine, new._machine), **envelope)


def fix(topo: Topology) -> FixReport:
    """The setpci commands and kernel option that make redirected pairs direct. Nothing is run."""
    return FixReport(**plan_fix(topo._machine), **envelope_of(topo))
