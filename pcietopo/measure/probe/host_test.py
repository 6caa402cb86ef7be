"""One GPU's copies to and from the host, which prove its link and its riser."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pcietopo.measure.probe.driver import Trouble, Unable
from pcietopo.measure.probe.flow import HOST
from pcietopo.measure.probe.gauges import Links, capacity, has_fallen
from pcietopo.measure.probe.roster import LOST
from pcietopo.measure.probe.site import Site
from pcietopo.measure.probe.timing import Load

_BURSTS_PER_WARM_UP = 40
_LEAST_BURSTS = 10
_BUSY_MEMORY_SHARE = 0.5


@contextmanager
def charged_to(site: Site, gpu: str) -> Iterator[None]:
    """Turns a failure into this GPU's result."""
    try:
        yield
    except Trouble as trouble:
        site.log.note_gpu(gpu, fault=trouble.fault, skipped=None)
        if trouble.fault.kind == "corrupt":
            site.log.note_gpu(gpu, data_checked=True)
    except Unable as unable:
        site.log.note_gpu(gpu, skipped=str(unable))


def refuse_if_busy(site: Site, gpu: str) -> None:
    activity = site.gauges.activity(site.machine.gpus[gpu])
    # A container does not see other containers' processes, and amdgpu lists none.
    if activity is None:
        used = site.gauges.used_share(site.machine.gpus[gpu])
        if (site.drivers[gpu].used_share(gpu) if used is None else used) > _BUSY_MEMORY_SHARE:
            activity = "over half of its memory is in use"
    if activity:
        raise Unable(f"It is busy: {activity}. --force probes it anyway, and may disturb that job.")


def check_host_copies(site: Site, gpu: str, when: str) -> None:
    for load in (site.download(gpu), site.upload(gpu)):
        site.timer(gpu).check_small(load, when)


def recheck(site: Site, gpu: str, when: str) -> None:
    """After trouble that may have been this GPU's own."""
    with charged_to(site, gpu):
        if site.gauges.is_lost(gpu):
            raise Trouble(LOST)
        check_host_copies(site, gpu, when)
        site.timer(gpu).check_large([site.download(gpu), site.upload(gpu)], when)


def measure_host_copies(site: Site, gpu: str, when: str = "before any load") -> None:
    timer, card = site.timer(gpu), site.machine.gpus[gpu]
    check_host_copies(site, gpu, when)

    def at_top_speed(readings: list[Links]) -> bool:
        speeds = ((readings[-1].get(link.lower), link.best_gen) for link in card.links)
        slow = any(now and best and (now.gen or best) < best for now, best in speeds)
        return len(readings) >= _LEAST_BURSTS and readings[-1] == readings[-2] and not slow

    _warm_up(site, gpu, at_top_speed)
    loads, rounds, readings = _time_both_ways(site, gpu)
    if has_fallen(readings[0], readings[-1]):
        loads, rounds, readings = _time_both_ways(site, gpu)  # The link woke late.
    site.log.loaded_links |= max(readings, key=capacity)
    site.log.note_gpu(gpu, skipped=None, **rounds)
    timer.check_large(loads, "under load")
    site.log.note_gpu(gpu, data_checked=True)


def _time_both_ways(site: Site, gpu: str) -> tuple[list[Load], dict[str, list[float]], list[Links]]:
    timer, card = site.timer(gpu), site.machine.gpus[gpu]
    loads = {"h2d_gbs": timer.tuned(Load(HOST, gpu)), "d2h_gbs": timer.tuned(Load(gpu, HOST))}
    rounds: dict[str, list[float]] = {name: [] for name in loads}
    readings: list[Links] = []

    def read_links() -> None:
        readings.append(site.gauges.links(card))

    for _ in range(site.pace.rounds):
        for name, load in loads.items():
            rounds[name].append(timer.run([load], site.pace.sample_s, read_links)[0])
    return list(loads.values()), rounds, readings


def wake(site: Site, gpu: str) -> None:
    """Bring a link that has idled since the host test back to what it reached there."""

    def is_back(readings: list[Links]) -> bool:
        return not has_fallen(readings[-1], site.log.loaded_links)

    if site.log.gpus[gpu].link_drops or is_back([site.gauges.links(site.machine.gpus[gpu])]):
        return
    if not is_back(_warm_up(site, gpu, is_back)):
        site.log.note_gpu(gpu, link_drops=1)


def _warm_up(site: Site, gpu: str, is_enough: Callable[[list[Links]], bool]) -> list[Links]:
    """Copy in bursts, and read the links during each."""
    timer, card = site.timer(gpu), site.machine.gpus[gpu]
    burst_s = site.pace.warm_up_s / _BURSTS_PER_WARM_UP
    load, spent_s = Load(HOST, gpu), 0.0
    readings: list[Links] = []
    for _ in range(2 * _BURSTS_PER_WARM_UP):
        gbs, took_s = timer.run([load], burst_s, lambda: readings.append(site.gauges.links(card)))
        load, spent_s = load._replace(gbs=gbs), spent_s + took_s
        if is_enough(readings) or spent_s >= site.pace.warm_up_s:
            break
    return readings
