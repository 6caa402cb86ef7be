"""Judging one pair's measurement against its prediction. The first rule that answers decides."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pcietopo.model.measurement import MeasuredPair
from pcietopo.model.rates import line_rate
from pcietopo.model.results import Pair, Route, Verdict
from pcietopo.rules.bandwidth import Estimate, direct_estimate, via_cpu_estimate
from pcietopo.rules.engine import Answer, Question
from pcietopo.rules.routing import Routing
from pcietopo.topology.machine import narrowest_link

SLOW_SHARE = 0.7
# Benchmarks print two decimals and time few copies.
_SLACK = 1.03
# Staged copies take 10 us or more; peer copies 0.4 to 2.6, or up to 10 in old benchmarks.
_STAGED_LATENCY_US = 10.0
_PEER_LATENCY_US = 5.0


class Judgement(NamedTuple):
    verdict: Verdict
    observed: Route | None = None


@dataclass
class Trial:
    routing: Routing
    predicted: Pair
    reverse_route: Route
    measured: MeasuredPair

    @cached_property
    def gbs(self) -> float | None:
        """A pair without peer access is staged in both matrices."""
        if self.measured.gbs is None and self.predicted.route == "staged":
            return self.measured.staged_gbs
        return self.measured.gbs

    @property
    def rate(self) -> float:
        return self.gbs or 0.0

    @property
    def is_slow(self) -> bool | None:
        """None where no rate was predicted."""
        expected = self.predicted.expected_gbs
        return None if expected is None else self.rate < SLOW_SHARE * expected[0]

    def noted(self, rule: str) -> bool:
        return any(reason.rule == rule for reason in self.predicted.reasons)

    @cached_property
    def pcie_ceiling(self) -> float:
        """The most that these two cards could pass over PCIe by any route."""
        ends = [end.link for end in self.routing.case.ends]
        return min(line_rate(k.top_gen or 6, k.top_width or k.width or 16) for k in ends)

    @cached_property
    def uplink_gbs(self) -> float | None:
        """The narrowest link that both GPUs share on their way to the CPU."""
        case = self.routing.case
        shared = [link for link in case.src.links if link not in case.direct_links]
        link = narrowest_link(shared) if case.switch and case.cpu_links else None
        return link.ceiling_gbs if link else None

    @cached_property
    def looks_staged(self) -> bool | None:
        """Latency tells staging from peer access; one-way bandwidth often does not."""
        latency, staged = self.measured.latency_us, self.measured.staged_latency_us
        if latency is None:
            return None
        if latency < _PEER_LATENCY_US:
            return False
        return True if latency >= _STAGED_LATENCY_US and latency >= 0.7 * (staged or 0) else None

    @cached_property
    def avoids_uplink(self) -> str | None:
        """Evidence that traffic stays in the switch: more than the uplink could carry."""
        uplink, two_way = self.uplink_gbs, self.measured.two_way_gbs
        if uplink and self.rate > uplink * _SLACK:
            return f"One way it beats the switch's uplink, {uplink:.3g} GB/s."
        same_both_ways = self.predicted.route == self.reverse_route
        if uplink and two_way and same_both_ways and two_way > uplink * _SLACK:
            return (
                f"Both ways at once it beats the switch's uplink, {uplink:.3g} GB/s, which two "
                "flows through the CPU would share."
            )
        return None

    @cached_property
    def shares_uplink(self) -> str | None:
        """Evidence that both directions climb to the CPU: together they fill the uplink."""
        uplink, two_way = self.uplink_gbs, self.measured.two_way_gbs
        if not uplink or not two_way or self.predicted.route != self.reverse_route:
            return None
        if two_way <= min(uplink, 1.2 * self.rate) and 2 * self.rate >= 1.2 * uplink:
            return "Both ways at once it moves no more than one way, as over a shared uplink."
        return None


VERDICTS: Question[Trial, Judgement] = Question()
Judged = Answer[Judgement] | None


@VERDICTS.rule
def no_figure(trial: Trial) -> Judged:
    """The benchmark has no one-way figure for the pair."""
    if trial.gbs is not None:
        return None
    return Answer(Judgement("not-measured"), "The benchmark has no one-way figure for it.")


@VERDICTS.rule
def not_blocked(trial: Trial) -> Judged:
    """Nothing was expected to arrive."""
    if trial.predicted.route != "blocked":
        return None
    message = (
        f"{trial.predicted.reasons[0].message} Yet copies finished: the machine has changed "
        "since, or the writes were dropped."
    )
    return Answer(Judgement("contradicted"), message)


@VERDICTS.rule
def above_pcie(trial: Trial) -> Judged:
    """Only a GPU fabric beats the cards' own links."""
    if trial.routing.used_fabric or trial.rate <= trial.pcie_ceiling * _SLACK:
        return None
    beyond = f"It beats the cards' PCIe links, {trial.pcie_ceiling:.3g} GB/s"
    if trial.noted("fabric-unread"):
        verdict: Verdict = "unpredicted" if trial.predicted.route == "unknown" else "contradicted"
        message = f"{beyond}: NVLink joins them, which the input did not show."
        return Answer(Judgement(verdict, "nvlink"), message)
    if trial.routing.case.machine.virtual:
        return None  # A guest's link registers may be invented too.
    message = f"{beyond}: the writes are being lost, or the benchmark ran on other hardware."
    return Answer(Judgement("contradicted"), message)


@VERDICTS.rule
def staged_instead(trial: Trial) -> Judged:
    """Peer access was expected, but the latency is that of staging."""
    if trial.predicted.route in ("staged", "unknown") or not trial.looks_staged:
        return None
    staged = trial.measured.staged_gbs
    if staged is None or abs(trial.rate - staged) > 0.05 * staged:
        return None
    message = "Rate and latency are those with peer access off: the copies are staged."
    return Answer(Judgement("contradicted", "staged"), message)


@VERDICTS.rule
def peer_instead(trial: Trial) -> Judged:
    """Staging was expected, but no staged copy is this quick."""
    if trial.predicted.route != "staged" or trial.looks_staged is not False:
        return None
    route: Route = "direct" if trial.routing.wiring.value == "direct" else "via-cpu"
    message = f"Its latency is too low for staging: the driver allows peer access ({route})."
    return Answer(Judgement("contradicted", route), message)


@VERDICTS.rule
def direct_instead(trial: Trial) -> Judged:
    """A way through the CPU was expected, but it cannot carry this much."""
    ceiling = trial.predicted.ceiling_gbs
    if trial.predicted.route != "via-cpu":
        return None
    evidence = trial.avoids_uplink
    if ceiling and trial.rate > ceiling * _SLACK and trial.noted("partitioned-switch"):
        evidence = f"It beats the way through the CPU, {ceiling:.3g} GB/s."
    if not evidence:
        return None
    return Answer(Judgement("contradicted", "direct"), f"{evidence} So the route is direct.")


@VERDICTS.rule
def above_ceiling(trial: Trial) -> Judged:
    """No link carries more than its line rate."""
    ceiling = trial.predicted.ceiling_gbs
    if ceiling is None or trial.rate <= ceiling * _SLACK:
        return None
    message = (
        f"It beats the route's line rate, {ceiling:.3g} GB/s: a link was narrower when it was "
        "read, or the writes are being lost."
    )
    return Answer(Judgement("contradicted"), message)


@VERDICTS.rule
def pcie_instead(trial: Trial) -> Judged:
    """A fabric was expected, but the rate is that of the PCIe route."""
    case = trial.routing.case
    if not trial.routing.used_fabric or trial.is_slow is False:
        return None
    direct = trial.routing.wiring.value == "direct"
    if not _fits(trial.rate, direct_estimate(case) if direct else via_cpu_estimate(case)):
        return None
    route: Route = "direct" if direct else "via-cpu"
    message = f"The rate is that of the PCIe route ({route}): the fabric is not in use."
    return Answer(Judgement("contradicted", route), message)


@VERDICTS.rule
def redirected_instead(trial: Trial) -> Judged:
    """A direct route was expected, but the switch's uplink is in the way."""
    if trial.predicted.route != "direct" or trial.avoids_uplink:
        return None
    evidence = trial.shares_uplink
    if not evidence and trial.is_slow and _fits(trial.rate, via_cpu_estimate(trial.routing.case)):
        evidence = "The rate is that of the switch's narrower uplink."
    if not evidence:
        return None
    message = f"{evidence} So it goes via the CPU: look at ACS and the IOMMU."
    return Answer(Judgement("contradicted", "via-cpu"), message)


@VERDICTS.rule
def slow(trial: Trial) -> Judged:
    """Under 70% of the expected range's low end."""
    if not trial.is_slow:
        return None
    message = (
        f"It is under {SLOW_SHARE:.0%} of the least expected. Look at the links under load, "
        "ACS and the IOMMU."
    )
    return Answer(Judgement("slow"), message)


@VERDICTS.rule
def no_route(trial: Trial) -> Judged:
    """The input was too thin to predict a route, though the measurement may show one."""
    if trial.predicted.route != "unknown":
        return None
    why = trial.predicted.reasons[0].message
    if evidence := trial.avoids_uplink:
        return Answer(Judgement("unpredicted", "direct"), f"{why} {evidence} So it is direct.")
    if trial.looks_staged is False and (evidence := trial.shares_uplink):
        return Answer(Judgement("unpredicted", "via-cpu"), f"{why} {evidence} So it is redirected.")
    return Answer(Judgement("unpredicted"), why)


@VERDICTS.rule
def route_shown(trial: Trial) -> Judged:
    """The measurement could tell the routes apart, and shows the predicted one."""
    route = trial.predicted.route
    evidence = None
    if trial.routing.used_fabric and trial.rate > trial.pcie_ceiling * _SLACK:
        evidence = "It beats what PCIe could carry."
    elif route == "staged" and trial.looks_staged:
        evidence = "Its latency is that of a copy through host RAM."
    elif route == "direct":
        evidence = trial.avoids_uplink
    elif route == "via-cpu" and trial.looks_staged is False:
        evidence = trial.shares_uplink
    return Answer(Judgement("confirmed", route), evidence) if evidence else None


@VERDICTS.rule
def no_rate(trial: Trial) -> Judged:
    """The route is predicted, but not its rate."""
    if trial.predicted.expected_gbs is not None:
        return None
    return Answer(Judgement("unpredicted"), "The input does not give the route's link rates.")


@VERDICTS.rule
def fits(trial: Trial) -> Judged:
    """It fits, but would fit another route too."""
    expected = trial.predicted.expected_gbs
    assert expected is not None
    if trial.rate < expected[0]:
        how = "is a little under the expected range"
    else:
        how = "fits" if trial.rate <= expected[1] else "is over the expected range"
    peer_shown = trial.looks_staged is False and not trial.routing.used_fabric
    doubt = "a switch and the CPU forward alike" if peer_shown else "other routes give it too"
    shown = " and latency shows peer access" if peer_shown else ""
    return Answer(Judgement("consistent"), f"The rate {how}{shown}, but {doubt}.")


def _fits(rate: float, estimate: Estimate) -> bool:
    span = estimate.expected_gbs
    return span is not None and 0.9 * span[0] <= rate <= 1.1 * span[1]
