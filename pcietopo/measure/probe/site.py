"""What every test of the probe works with."""

from dataclasses import dataclass

from pcietopo.measure.probe.driver import Driver
from pcietopo.measure.probe.flow import HOST
from pcietopo.measure.probe.gauges import Gauges
from pcietopo.measure.probe.logbook import Logbook
from pcietopo.measure.probe.timing import Load, Pace, Timer
from pcietopo.topology.machine import Machine


@dataclass
class Site:
    machine: Machine
    log: Logbook
    gauges: Gauges
    drivers: dict[str, Driver]
    """For each GPU that takes part."""
    pace: Pace
    force: bool

    def timer(self, gpu: str) -> Timer:
        return Timer(self.drivers[gpu], self.pace)

    def title(self, gpu: str) -> str:
        return self.machine.title(self.machine.gpus[gpu])

    def upload(self, gpu: str) -> Load:
        """At the rate that the host test found."""
        return Load(HOST, gpu, gbs=self.log.gpus[gpu].h2d_gbs or Load(HOST, gpu).gbs)

    def download(self, gpu: str) -> Load:
        return Load(gpu, HOST, gbs=self.log.gpus[gpu].d2h_gbs or Load(gpu, HOST).gbs)
