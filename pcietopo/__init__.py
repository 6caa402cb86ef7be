"""Find a machine's PCIe topology, and predict how each GPU reaches the others.

>>> import pcietopo
>>> pcietopo.predict(pcietopo.example("switch-box"), 0, 1).pcie_route
'redirected'

``__all__`` is the public API. Everything in the subpackages is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pcietopo.errors import (
    InputError,
    OutputError,
    PcietopoError,
    ProbeError,
    ProbeInterrupted,
    UsageError,
)

__version__ = "0.1.0"

__all__ = [
    "CheckReport",
    "DiffReport",
    "ExplainReport",
    "ExportReport",
    "FixReport",
    "FleetReport",
    "Gpu",
    "InputError",
    "MatrixReport",
    "Measurement",
    "OutputError",
    "Pair",
    "PcietopoError",
    "PickReport",
    "ProbeError",
    "ProbeInterrupted",
    "ShowReport",
    "Snapshot",
    "Topology",
    "TrafficReport",
    "UsageError",
    "VerifyReport",
    "Watch",
    "WatchEvent",
    "check",
    "diff",
    "example",
    "explain",
    "export",
    "fix",
    "fleet",
    "load",
    "matrix",
    "pick",
    "predict",
    "predict_all",
    "probe",
    "scan",
    "show",
    "snapshot",
    "to_dot",
    "traffic",
    "verify",
    "watch",
]

if TYPE_CHECKING:
    from pcietopo.api.machines import Topology, example, load, scan, snapshot
    from pcietopo.api.measuring import probe, verify
    from pcietopo.api.minding import check, diff, fix, watch
    from pcietopo.api.planning import export, fleet, pick, traffic
    from pcietopo.api.routes import explain, matrix, predict, predict_all, show, to_dot
    from pcietopo.health.watching.run import Watch
    from pcietopo.model.measurement import Measurement
    from pcietopo.model.plans import FleetReport, PickReport, TrafficReport
    from pcietopo.model.reports import CheckReport, DiffReport, ExportReport, FixReport, WatchEvent
    from pcietopo.model.results import (
        ExplainReport,
        Gpu,
        MatrixReport,
        Pair,
        ShowReport,
        VerifyReport,
    )
    from pcietopo.model.snapshot import Snapshot
else:
    # The most used come first, since looking in one loads it.
    _HOMES = ("api.machines", "api.routes", "model.reports", "api.minding")
    _HOMES += ("api.measuring", "api.planning")

    def __getattr__(name: str) -> object:
        # Loaded on first use, so that `--help` need not wait for pydantic and networkx.
        for home in _HOMES if name in __all__ else ():
            if found := getattr(import_module(f"pcietopo.{home}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'pcietopo' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
