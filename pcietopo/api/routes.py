"""What is wired where, and how each pair talks."""

from typing import TYPE_CHECKING

from pcietopo.api.machines import Topology, envelope_of
from pcietopo.errors import UsageError
from pcietopo.model.results import ExplainReport, MatrixReport, Pair, ShowReport
from pcietopo.rules.case import Case
from pcietopo.rules.hops import trace
from pcietopo.rules.predict import every_pair, predict_pair
from pcietopo.rules.routing import Routing

if TYPE_CHECKING:
    from pcietopo.model.plans import TrafficReport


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
    return ShowReport(virtual=topo.virtual, gpus=topo.gpus, graph=graph, **envelope_of(topo))


def matrix(topo: Topology, *, nics: bool = False) -> MatrixReport:
    """``predict_all``, with the assumptions and gaps behind it."""
    return MatrixReport(pairs=predict_all(topo, nics=nics), **envelope_of(topo))


def explain(topo: Topology, src: int | str, dst: int | str) -> ExplainReport:
    """``predict``, and the route hop by hop."""
    routing = _routing(topo, src, dst)
    return ExplainReport(pair=predict_pair(routing), hops=trace(routing), **envelope_of(topo))


def to_dot(
    topo: Topology, *, all_devices: bool = False, traffic: "TrafficReport | None" = None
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
