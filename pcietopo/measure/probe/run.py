"""One whole probe, from opening the libraries to the finished ``Measurement``."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import combinations, permutations

from pcietopo.errors import ProbeInterrupted
from pcietopo.measure.probe.driver import Trouble, Unable
from pcietopo.measure.probe.gauges import Gauges
from pcietopo.measure.probe.host_test import charged_to, measure_host_copies, refuse_if_busy
from pcietopo.measure.probe.logbook import Logbook
from pcietopo.measure.probe.pair_test import PairTests
from pcietopo.measure.probe.roster import Roster
from pcietopo.measure.probe.site import Site
from pcietopo.measure.probe.soak import soak
from pcietopo.measure.probe.timing import Pace
from pcietopo.measure.uplink import avoidable_uplink
from pcietopo.model.measurement import Measurement
from pcietopo.rules.case import Case
from pcietopo.rules.routing import Routing
from pcietopo.sources.system.live import timestamp
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint

Progress = Callable[[float, str], None]
"""Takes the share that is done, and words for what comes next."""


@dataclass(frozen=True)
class Options:
    gpus: Sequence[int | str] | None
    host_only: bool
    quick: bool
    duration_s: float | None
    force: bool
    nvml: bool
    progress: Progress


def run_probe(machine: Machine, options: Options) -> Measurement:
    options.progress(0, "Starting the driver")
    with closing(Roster()) as roster:
        roster.open(machine, _chosen(machine, options) if machine.gpus else [])
        machine = roster.with_unlisted_gpus(machine)
        chosen = _chosen(machine, options)
        with closing(Gauges(machine, chosen, options.nvml)) as gauges:
            site = _set_up(machine, chosen, roster, gauges, options)
            try:
                _run_tests(site, options)
            except KeyboardInterrupt:
                if site.log.is_empty:
                    raise
                roster.close()
                raise ProbeInterrupted(_write_up(site)) from None
            return _write_up(site)


def _chosen(machine: Machine, options: Options) -> list[Endpoint]:
    named = None if options.gpus is None else [machine.find(name) for name in options.gpus]
    return [gpu for gpu in machine.gpus.values() if named is None or gpu in named]


def _set_up(
    machine: Machine, chosen: list[Endpoint], roster: Roster, gauges: Gauges, options: Options
) -> Site:
    addresses = [gpu.address for gpu in chosen]
    log = Logbook(addresses, () if options.host_only else permutations(addresses, 2))
    drivers = {}
    for gpu in chosen:
        try:
            driver = drivers[gpu.address] = roster.enlist(machine, gpu)
            log.note_gpu(gpu.address, name=driver.names[gpu.address])
        except Unable as unable:
            log.note_gpu(gpu.address, skipped=str(unable))
        except Trouble as trouble:
            log.note_gpu(gpu.address, fault=trouble.fault, skipped=None)
    gauges.note_start()
    cases = [
        Case(machine, machine.gpus[src], machine.gpus[dst], True)
        for src, dst in log.pairs
        if src in drivers and dst in drivers
    ]
    route_tests = sum(avoidable_uplink(Routing(case)) is not None for case in cases)
    pace = Pace.plan(options.quick, len(drivers), len(cases), route_tests)
    return Site(machine, log, gauges, drivers, pace, options.force)


def _run_tests(site: Site, options: Options) -> None:
    couples = [] if options.host_only else list(combinations(site.log.gpus, 2))
    # Roughly in seconds, so that the bar moves evenly.
    per_gpu = site.pace.warm_up_s / 2 + 14 * site.pace.sample_s
    per_couple = 60 * site.pace.sample_s
    soak_s = options.duration_s or 0
    total = per_gpu * len(site.drivers) * (2 if soak_s else 1) + per_couple * len(couples) + soak_s
    done = 0.0

    def begin(words: str, weight: float) -> None:
        nonlocal done
        options.progress(done / total, words)
        done += weight

    for gpu in site.drivers:
        begin(f"{site.title(gpu)} and the host", per_gpu)
        with charged_to(site, gpu):
            if not site.force:
                refuse_if_busy(site, gpu)
            measure_host_copies(site, gpu)
    if soak_s:
        soak(site, soak_s, lambda share: options.progress((done + share * soak_s) / total, "Soak"))
        done += soak_s
        # A link that gave way in the soak and stayed low shows now.
        for gpu in filter(site.log.is_sound, site.drivers):
            begin(f"{site.title(gpu)} after the soak", per_gpu)
            with charged_to(site, gpu):
                measure_host_copies(site, gpu, "after the soak")
    pair_tests = PairTests(site)
    for one, other in couples:
        begin(f"{site.title(one)} and {site.title(other)}", per_couple)
        pair_tests.run(one, other)


def _write_up(site: Site) -> Measurement:
    log = site.log
    # NVML can be slow after a fault, and a second Ctrl-C must not cost the figures.
    with suppress(KeyboardInterrupt):
        for gpu in site.drivers:
            log.note_gpu(gpu, replays=site.gauges.replay_rise(site.machine.gpus[gpu]))
    return Measurement(
        taken_at=timestamp(),
        gpus=tuple(log.gpus.values()),
        pairs=tuple(log.pairs.values()),
        loaded_links=dict(sorted(log.loaded_links.items())),
        aer_errors=site.gauges.error_rises(),
        aer_uncorrected=site.gauges.error_rises("nonfatal", "fatal"),
        snapshot=site.machine.snapshot,
    )
