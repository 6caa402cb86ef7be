"""Copies between two GPUs: first with peer access off, then on, with the bytes compared."""

import math
from collections import defaultdict
from collections.abc import Callable

from pcietopo.measure.pair_verdicts import PEER_LATENCY_US
from pcietopo.measure.probe.driver import Trouble, Unable
from pcietopo.measure.probe.host_test import check_host_copies, wake
from pcietopo.measure.probe.logbook import Direction
from pcietopo.measure.probe.route_test import run_route_test
from pcietopo.measure.probe.site import Site
from pcietopo.measure.probe.timing import Load
from pcietopo.rules.case import Case
from pcietopo.rules.routing import Routing

# Each hang costs a deadline, and risks a GPU that only a reboot brings back.
_MOST_HUNG_PARTNERS = 2
_MOST_HANGS = 6
_FORCE = "--force runs them anyway."


class PairTests:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._hangs = 0
        self._hung_with: defaultdict[str, set[str]] = defaultdict(set)
        self._unfit: dict[str, str] = {}
        self._loads: dict[Direction, Load] = {}
        self._peers: dict[Direction, list[Direction]] = {}
        """The peer access that each direction's copies run with."""

    def run(self, one: str, other: str) -> None:
        both = [(one, other), (other, one)]
        going = [way for way in both if self._attempt(self._one_way, way)]
        if going == both and all(self._site.log.pairs[way].gbs for way in both):
            self._attempt(self._both_ways, *both)
        for way in going:
            if self._site.log.pairs[way].fault is None:
                self._attempt(self._after_load, way)

    def _attempt(self, step: Callable[..., None], *ways: Direction) -> bool:
        """Turns a failure into these pairs' results. True if all went well."""
        log = self._site.log
        try:
            if objection := self._objection(*ways[0]):
                raise Unable(objection)
            step(*ways)
        except Unable as unable:
            for way in ways:
                log.note_pair(way, skipped=str(unable))
            return False
        except Trouble as trouble:
            named = {w: f for flow, f in trouble.culprits.items() for w in ways if flow[:2] == w}
            for way in ways:
                if fault := named.get(way) if named else trouble.fault:
                    checked = log.pairs[way].data_checked or fault.kind == "corrupt"
                    log.note_pair(way, fault=fault, skipped=None, data_checked=checked)
            if trouble.fault.kind == "hung":
                self._recover(*ways[0])
            return False
        return True

    def _objection(self, *gpus: str) -> str | None:
        site = self._site
        for gpu in gpus:
            if not site.log.is_sound(gpu):
                cause = site.log.gpus[gpu].skipped or "Its own copies to the host failed."
                return f"{site.title(gpu)} was left out. {cause}"
            if gpu in self._unfit:
                return f"{site.title(gpu)} was left out. {self._unfit[gpu]}"
        if site.drivers[gpus[0]] is not site.drivers[gpus[-1]]:
            return "They have different drivers, and neither copies to the other's GPU."
        if self._hangs >= _MOST_HANGS:
            return f"After {_MOST_HANGS} hangs, no more pairs were tried."
        return None

    def _recover(self, one: str, other: str) -> None:
        self._hangs += 1
        for gpu, partner in ((one, other), (other, one)):
            self._hung_with[gpu].add(partner)
            if len(self._hung_with[gpu]) >= _MOST_HUNG_PARTNERS:
                self._unfit[gpu] = "Its copies have hung with two other GPUs."
            try:
                check_host_copies(self._site, gpu, "after a hang")
            except Trouble:
                self._unfit[gpu] = "Since a hang, its copies to the host fail too."
            except Unable as unable:
                self._unfit[gpu] = str(unable)

    def _one_way(self, way: Direction) -> None:
        site, (src, dst) = self._site, way
        timer, driver = site.timer(src), site.drivers[src]
        allowed = [pair for pair in (way, way[::-1]) if driver.can_access(*pair)]
        site.log.note_pair(way, peer_access=way in allowed)
        self._peers[way] = []
        driver.set_peers([])

        library_stages = driver.stages_with_access_off or not allowed
        staged = Load(src, dst, "write" if library_stages else "relay")
        timer.check_small(staged, "with peer access off")
        hazard = self._hazard(way) if way in allowed else None
        if way in allowed and not hazard and self._enable(way, allowed):
            self._check(way, "before any load")
            driver.set_peers([])
        for gpu in way:
            wake(site, gpu)

        rates, latencies = self._measure(way, staged, math.inf)
        site.log.note_pair(way, staged_gbs=rates, staged_latency_us=latencies)
        if hazard:
            site.log.note_pair(way, skipped=hazard)
            return
        if self._peers[way]:
            driver.set_peers(self._peers[way])
            rates, latencies = self._measure(way, Load(src, dst), PEER_LATENCY_US)
        site.log.note_pair(way, gbs=rates, latency_us=latencies, skipped=None)

    def _hazard(self, way: Direction) -> str | None:
        machine = self._site.machine
        if self._site.force:
            return None
        routing = self._routing(way)
        # What was read counts too: an assumption must not switch off a safeguard.
        as_read = [d.iommu for d in machine.snapshot.devices if d.address in way]
        if routing.translating or "on" in as_read:
            return (
                "The IOMMU is translating, which has made peer copies hang GPUs and lose data. "
                f"Only staged copies ran. Boot with iommu=pt; {_FORCE}"
            )
        if routing.route == "blocked":
            return f"ACS blocks peer copies, which would then fail or hang. {_FORCE}"
        return None

    def _enable(self, way: Direction, allowed: list[Direction]) -> bool:
        try:
            self._site.drivers[way[0]].set_peers(allowed)
        except Unable as error:
            self._site.drivers[way[0]].set_peers([])
            self._site.log.note_pair(way, peer_access=False, access_error=str(error))
            return False
        self._peers[way] = allowed
        return True

    def _measure(
        self, way: Direction, load: Load, doubt_above_us: float
    ) -> tuple[list[float], list[float]]:
        timer, host = self._site.timer(way[0]), self._site.download(way[0])
        load = self._loads[way] = timer.tuned(load)
        return timer.rounds(load), timer.latencies_us(load, host.gbs, doubt_above_us)

    def _check(self, way: Direction, when: str) -> None:
        """The bytes go from source to destination both times: pushed, then pulled."""
        timer = self._site.timer(way[0])
        timer.check_small(Load(*way), when)
        if way[::-1] in self._peers[way]:
            timer.check_small(Load(*way, "read"), when)

    def _both_ways(self, *ways: Direction) -> None:
        timer, loads = self._site.timer(ways[0][0]), [self._loads[way] for way in ways]
        timer.driver.set_peers(self._peers[ways[0]] or self._peers[ways[1]])
        rates = timer.rounds(*loads)
        for way in ways:
            self._site.log.note_pair(way, two_way_gbs=rates)
        timer.check_large([self._checkable(load) for load in loads], "both ways at once")

    def _after_load(self, way: Direction) -> None:
        site, load = self._site, self._loads[way]
        timer = site.timer(way[0])
        timer.driver.set_peers(self._peers[way])
        if self._peers[way]:
            fit = [gpu for gpu in site.drivers if not self._objection(way[0], gpu)]
            site.log.note_pair(way, route_test=run_route_test(site, self._routing(way), load, fit))
            self._check(way, "after load")
        timer.check_large([self._checkable(load)], "under load")
        site.log.note_pair(way, data_checked=True)

    def _checkable(self, load: Load) -> Load:
        """The patterns travel over the host links, which may be far slower than the pair's."""
        hosts = (self._site.upload(gpu).gbs for gpu in load.flow(0).gpus)
        return load._replace(gbs=min(load.gbs, *hosts))

    def _routing(self, way: Direction) -> Routing:
        machine = self._site.machine
        return Routing(Case(machine, machine.gpus[way[0]], machine.gpus[way[1]], True))
