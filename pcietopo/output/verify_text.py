"""``verify``, for the terminal."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console

from pcietopo.model.results import FAILING_VERDICTS, PairVerdict, VerifyReport
from pcietopo.output import words
from pcietopo.output.terminal import ROUTE_STYLES, plain, print_columns, say
from pcietopo.topology.machine import Machine

_VERDICT_STYLES = {"confirmed": "green", "consistent": "green"} | dict.fromkeys(
    FAILING_VERDICTS, "bold red"
)


def print_verdicts(console: Console, machine: Machine, report: VerifyReport) -> None:
    notes = {text: n for n, text in enumerate(dict.fromkeys(p.reason for p in report.pairs), 1)}
    sources = list(dict.fromkeys(pair.source for pair in report.pairs))
    for source in sources:
        if len(sources) > 1:
            say(console, f"{source or 'In no benchmark'}:", style="bold")
        _print_table(console, machine, [p for p in report.pairs if p.source == source], notes)
        console.print()
    for text, number in notes.items():
        say(console, text, first=f"[{number}] ")
    if notes:
        console.print()
    tally = Counter(pair.verdict for pair in report.pairs)
    counts = ", ".join(f"{number} {verdict}" for verdict, number in tally.most_common())
    say(console, f"Ordered pairs: {counts}." if tally else "No pair was measured.", style="bold")


def _print_table(
    console: Console, machine: Machine, pairs: Sequence[PairVerdict], notes: dict[str, int]
) -> None:
    headings = ("GPUs", "predicted", "expected GB/s", "measured", "verdict", "")
    table = [[plain(heading, "bold") for heading in headings]]
    table += [
        [
            plain(f"{machine.index_of[pair.src]} -> {machine.index_of[pair.dst]}"),
            plain(pair.route, ROUTE_STYLES[pair.route]),
            plain(words.rate_span(pair.expected_gbs)),
            plain("-" if pair.measured_gbs is None else f"{pair.measured_gbs:.2f}"),
            plain(pair.verdict, _VERDICT_STYLES.get(pair.verdict, "")),
            plain(f"[{notes[pair.reason]}]", "dim"),
        ]
        for pair in pairs
    ]
    print_columns(console, table, right=(2, 3))
