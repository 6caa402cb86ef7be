"""All GPUs copy to and from the host at once, for a time, with the bytes compared."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pcietopo.measure.probe.driver import Driver, Trouble, Unable
from pcietopo.measure.probe.gauges import has_fallen
from pcietopo.measure.probe.host_test import charged_to, recheck, wake
from pcietopo.measure.probe.site import Site
from pcietopo.measure.probe.timing import Timer
from pcietopo.model.measurement import Fault

_BURST_S = 0.25


def soak(site: Site, duration_s: float, report: Callable[[float], None]) -> None:
    """A GPU that fails drops out, and the rest go on."""
    for gpu in filter(site.log.is_sound, site.drivers):
        with charged_to(site, gpu):
            wake(site, gpu)
            site.log.note_gpu(gpu, link_drops=0)
    was_low: set[str] = set()
    began = time.monotonic()
    while gpus := list(filter(site.log.is_sound, site.drivers)):
        low = _burst(site, gpus)
        elapsed_s = time.monotonic() - began
        for gpu in gpus:
            drops = (site.log.gpus[gpu].link_drops or 0) + (gpu in low - was_low)
            site.log.note_gpu(gpu, soaked_s=round(elapsed_s, 1), link_drops=drops)
        was_low = low
        report(min(elapsed_s / duration_s, 1))
        if elapsed_s >= duration_s:
            return


def _burst(site: Site, gpus: list[str]) -> set[str]:
    """Returns the GPUs whose links are lower than they were in the host test."""
    crews: dict[Driver, list[str]] = {}
    for gpu in gpus:
        crews.setdefault(site.drivers[gpu], []).append(gpu)
    started = []
    for driver, crew in crews.items():
        with _charged_to_culprits(site, crew):
            loads = [load for gpu in crew for load in (site.download(gpu), site.upload(gpu))]
            flows = Timer(driver, site.pace).flows(loads, _BURST_S)
            driver.start(flows, _BURST_S * len(crew), checked=True)
            started.append(driver)
    links = {gpu: site.gauges.links(site.machine.gpus[gpu]) for gpu in gpus}
    for driver in started:
        with _charged_to_culprits(site, crews[driver]):
            driver.finish()
            driver.compare("during the soak")
    return {gpu for gpu in gpus if has_fallen(links[gpu], site.log.loaded_links)}


@contextmanager
def _charged_to_culprits(site: Site, crew: list[str]) -> Iterator[None]:
    try:
        yield
    except Trouble as trouble:
        faults = {flow.gpus[0]: fault for flow, fault in trouble.culprits.items()}
        for gpu, fault in faults.items():
            site.log.note_gpu(gpu, fault=fault)
        if not faults:
            _find_culprits(site, crew, trouble.fault)
    except Unable as unable:
        for gpu in crew:
            site.log.note_gpu(gpu, skipped=f"The soak ended early. {unable}")


def _find_culprits(site: Site, crew: list[str], fault: Fault) -> None:
    """The library failed without naming a GPU, so each is tried alone."""
    for gpu in crew:
        recheck(site, gpu, "after the soak failed")
    if not any(site.log.gpus[gpu].fault for gpu in crew):
        doubt = " All were copying, so which GPU caused it is not known: soak fewer with --gpus."
        fault = Fault(kind="hung", detail=fault.detail + doubt * (len(crew) > 1))
        for gpu in crew:
            site.log.note_gpu(gpu, fault=fault)
