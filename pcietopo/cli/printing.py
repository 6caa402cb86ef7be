"""Putting a report on the terminal, as text or JSON."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

import pcietopo

if TYPE_CHECKING:
    from rich.console import Console

    from pcietopo.model.results import Report


def is_stdout(output: Path | None) -> bool:
    return str(output) == "-"


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def print_report(
    topo: "pcietopo.Topology",
    report: "Report",
    as_json: bool,
    print_text: Callable[["Console"], None],
) -> None:
    from pcietopo.output import terminal

    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    console = terminal.make_console()
    terminal.print_provisos(console, topo._machine)
    print_text(console)
    terminal.print_missing(console, report.missing)
