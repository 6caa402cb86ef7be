"""The commands that describe a machine."""

import json
from pathlib import Path

import click

import pcietopo
from pcietopo.cli.options import OUTPUT_PATH, Source, json_option, knowledge_options, source_options
from pcietopo.cli.printing import Drawing, drawing_options, print_json, print_report, put_file


@click.command(epilog="Example: pcietopo show --example mining-rig -o rig.svg")
@source_options
@knowledge_options
@click.option("--all", "all_devices", is_flag=True, help="Add other devices and empty ports.")
@drawing_options
@json_option
def show(source: Source, all_devices: bool, dot: bool, output: Path | None, as_json: bool) -> None:
    """Draw the tree down to each GPU."""
    from pcietopo.output import terminal
    from pcietopo.output.text import show as show_text

    drawing, topo = Drawing(dot, output, as_json), source.read()
    if drawing.is_wanted:
        drawing.put(source, pcietopo.to_dot(topo, all_devices=all_devices))
    if as_json:
        print_json(pcietopo.show(topo))
    elif drawing.is_wanted:
        terminal.print_missing(terminal.make_console(stderr=True), topo.missing)
    else:
        console = terminal.make_console()
        terminal.print_provisos(console, topo._machine)
        show_text.print_tree(console, topo._machine, topo.graph, all_devices)
        terminal.print_missing(console, topo.missing)


@click.command(epilog="Example: pcietopo matrix --example switch-box --assume acs=off")
@source_options
@knowledge_options
@click.option("--nics", is_flag=True, help="Add the pairs of a GPU and a NIC.")
@json_option
def matrix(source: Source, nics: bool, as_json: bool) -> None:
    """Predict the route and bandwidth of every pair."""
    topo = source.read()
    report = pcietopo.matrix(topo, nics=nics)
    if as_json:
        print_json(report)
        return
    from pcietopo.output.text.pairs import print_matrix

    print_report(topo, report, as_json, lambda out: print_matrix(out, topo._machine, report.pairs))


@click.command(epilog="Example: pcietopo explain 0 1 --example switch-box")
@click.argument("a")
@click.argument("b")
@source_options
@knowledge_options
@json_option
def explain(source: Source, a: str, b: str, as_json: bool) -> None:
    """Follow writes from A to B, and say which rules fired.

    A and B are GPU indexes, addresses, UUIDs or labels. One may be a NIC's address.
    """
    from pcietopo.output.text.pairs import print_explanation

    topo = source.read()
    report = pcietopo.explain(topo, a, b)
    print_report(topo, report, as_json, lambda out: print_explanation(out, topo._machine, report))


@click.command(epilog="Example: sudo pcietopo snapshot --redact -o rig.json")
@source_options
@click.option("-o", "--output", type=OUTPUT_PATH, help="Write this file instead of printing.")
@click.option("--redact", is_flag=True, help="Replace host name, UUIDs and serial numbers.")
@json_option
def snapshot(source: Source, output: Path | None, redact: bool, as_json: bool) -> None:
    """Save all that was read, for --from."""
    from pcietopo.output import terminal

    topo = source.read()
    text = pcietopo.snapshot(topo, redact=redact).to_json()
    put_file(source, output, text, as_json)
    if as_json:
        print_json({"schema": 1, "assumptions": {}, **json.loads(text)})
    terminal.print_missing(terminal.make_console(stderr=True), topo.missing)
