"""Holding a machine's predictions against measurements."""

from collections.abc import Iterator, Sequence
from functools import cache

from pcietopo.measure.join import has_addresses, join_gpus
from pcietopo.measure.p2p_test import parse_p2p_test
from pcietopo.measure.verdicts import VERDICTS, Trial
from pcietopo.model.address import address_order
from pcietopo.model.measurement import MeasuredPair, Measurement
from pcietopo.model.record import Missing
from pcietopo.model.results import Pair, PairVerdict
from pcietopo.rules.case import Case
from pcietopo.rules.predict import every_case, predict_pair
from pcietopo.rules.routing import Routing
from pcietopo.sources.text import PathLike, display_name, read_text, tidy
from pcietopo.topology.machine import Machine


def read_measurements(paths: Sequence[PathLike]) -> list[Measurement]:
    return [
        run for path in paths for run in parse_p2p_test(tidy(read_text(path)), display_name(path))
    ]


def judge(machine: Machine, measurements: Sequence[Measurement]) -> list[PairVerdict]:
    """A verdict for each pair in each measurement, and one for each pair that none covers."""
    verdicts = [verdict for run in measurements for verdict in _judge_run(machine, run)]
    covered = {(verdict.src, verdict.dst) for verdict in verdicts}
    for case in every_case(machine, nics=False):
        if (case.src.address, case.dst.address) not in covered:
            absent = {"verdict": "not-measured", "reason": "No benchmark has this pair."}
            verdicts.append(_verdict(predict_pair(Routing(case)), measured_gbs=None, **absent))
    return sorted(verdicts, key=lambda v: (address_order(v.src), address_order(v.dst)))


def measurement_gaps(measurements: Sequence[Measurement]) -> Iterator[Missing]:
    yield Missing(
        what="whether the bytes arrived: this benchmark never compares them, and corrupt P2P "
        "has been seen at full speed",
        remedy="run the CUDA sample simpleP2P, which does",
    )
    for measurement in measurements:
        if not has_addresses(measurement):
            yield Missing(
                what=f"the bus ids in {measurement.source}: GPUs were matched by index, and CUDA "
                "may number them otherwise",
                remedy="give the benchmark's whole output, with its Device lines",
            )


def _judge_run(machine: Machine, measurement: Measurement) -> Iterator[PairVerdict]:
    gpus = join_gpus(machine, measurement)
    cells = {(pair.src, pair.dst): pair for pair in measurement.pairs}

    @cache
    def route(src: int, dst: int) -> Routing:
        access = cells.get((src, dst), MeasuredPair(src=src, dst=dst)).peer_access
        return Routing(Case(machine, gpus[src], gpus[dst], access))

    for (src, dst), measured in cells.items():
        if gpus[src] is gpus[dst]:
            continue
        routing = route(src, dst)
        trial = Trial(routing, predict_pair(routing), route(dst, src).route, measured)
        fired = VERDICTS.decide(trial)
        yield _verdict(
            trial.predicted,
            measured_gbs=trial.gbs,
            verdict=fired.value.verdict,
            observed_route=fired.value.observed,
            reason=fired.reason.message,
            source=measurement.source,
        )


def _verdict(predicted: Pair, **findings: object) -> PairVerdict:
    shared = predicted.model_dump(include={"src", "dst", "route", "expected_gbs", "ceiling_gbs"})
    return PairVerdict.model_validate(shared | findings)
