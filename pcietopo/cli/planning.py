"""The commands that turn answers into decisions."""

import sys
from pathlib import Path

import click

import pcietopo
from pcietopo.cli.options import (
    EXIT_UNABLE,
    OUTPUT_PATH,
    Source,
    assume_option,
    completing,
    expect_option,
    json_option,
    knowledge_options,
    parse_assume,
    source_options,
    split_lists,
)
from pcietopo.cli.printing import Drawing, drawing_options, print_json, print_report, put_file


@click.command(epilog="Example: pcietopo traffic 0:2 1:3 --example switch-box")
@click.argument("flows", nargs=-1, metavar="[SRC:DST]...")
@source_options
@knowledge_options
@click.option(
    "--pattern",
    type=click.Choice(["ring", "all-to-all", "to-host", "from-host"]),
    metavar="NAME",
    help="ring, all-to-all, to-host or from-host.",
)
@click.option("--gpus", multiple=True, metavar="LIST", help="The pattern's GPUs, in order: 0,2,1.")
@drawing_options
@json_option
def traffic(
    source: Source,
    flows: tuple[str, ...],
    pattern: str | None,
    gpus: tuple[str, ...],
    dot: bool,
    output: Path | None,
    as_json: bool,
) -> None:
    """Share the links among transfers that run at once.

    SRC and DST are GPU indexes, addresses, UUIDs or labels, or `host`. Rates are upper bounds.
    """
    from pcietopo.output.text.plan import print_traffic

    drawing, topo = Drawing(dot, output, as_json), source.read()
    report = pcietopo.traffic(topo, flows, pattern=pattern, gpus=split_lists(gpus) or None)
    if drawing.is_wanted:
        drawing.put(source, pcietopo.to_dot(topo, traffic=report))
    if not drawing.is_printed:
        print_report(topo, report, as_json, lambda out: print_traffic(out, topo._machine, report))


@click.command(epilog='Example: eval "$(pcietopo pick 4 --env)"')
@click.argument("n", type=int)
@source_options
@knowledge_options
@click.option("--exclude", multiple=True, metavar="LIST", help="GPUs to leave alone, such as 0,3.")
@click.option("--env", is_flag=True, help="Print the variables, as lines for a shell to eval.")
@json_option
def pick(source: Source, n: int, exclude: tuple[str, ...], env: bool, as_json: bool) -> None:
    """Choose the N GPUs that talk to each other best.

    With --env it exits 3 if the driver's names for them are not known.
    """
    from pcietopo.output import terminal
    from pcietopo.output.text.plan import print_pick, shell_lines

    if env and as_json:
        raise pcietopo.UsageError("--env and --json both print: give one. The JSON holds env")
    topo = source.read()
    report = pcietopo.pick(topo, n, exclude=split_lists(exclude))
    if not env:
        print_report(topo, report, as_json, lambda out: print_pick(out, topo._machine, report))
        return
    are_named = any(name.endswith("VISIBLE_DEVICES") for name in report.env)
    click.echo(shell_lines(report.env if are_named else {}), nl=False)
    doubts = [report.reason] if report.ceiling_gbs is None else []
    terminal.print_notes(terminal.make_console(stderr=True), doubts + report.notes, gap=False)
    sys.exit(0 if are_named else EXIT_UNABLE)


def _kinds() -> list[str]:
    from pcietopo.output.exports import KINDS

    return KINDS


@click.command(epilog="Example: sudo pcietopo export rig -o rig.toml")
@click.argument("kind", shell_complete=completing(_kinds))
@source_options
@knowledge_options
@click.option("-o", "--output", type=OUTPUT_PATH, help="Write this file instead of printing.")
@click.option(
    "--map",
    "mapped",
    multiple=True,
    metavar="HOST=GUEST",
    help="For nccl: a GPU or NIC of this host, and its address in a guest. Repeatable.",
)
@json_option
def export(
    source: Source, kind: str, output: Path | None, mapped: tuple[str, ...], as_json: bool
) -> None:
    """Write a file for another tool.

    \b
    rig         what a good machine should be, for `check --expect`
    nccl        topology XML, for NCCL_TOPO_FILE
    slurm       gres.conf
    prometheus  metrics, for node_exporter's textfile collector
    ansible     local facts
    graphml     the graph
    schema      JSON Schema of pcietopo's files and answers
    """
    from pcietopo.output import terminal

    address_map = _parse_map(split_lists(mapped))
    topo = None if kind == "schema" else source.read()
    report = pcietopo.export(topo, kind, address_map=address_map)
    put_file(source, output, report.text, as_json)
    if as_json:
        print_json(report)
    else:
        terminal.print_notes(terminal.make_console(stderr=True), report.notes, gap=False)


def _parse_map(items: list[str]) -> dict[int | str, str]:
    address_map: dict[int | str, str] = {}
    for item in items:
        host, _, guest = item.rpartition("=")
        if not host or host in address_map:
            raise pcietopo.UsageError(
                f"cannot map {item!r}: write HOST=GUEST, such as 41:00.0=06:00.0, once a device"
            )
        address_map[host] = guest
    return address_map


@click.command(epilog="Example: pcietopo fleet snapshots/")
@click.argument(
    "paths", nargs=-1, required=True, metavar="FILE...", type=click.Path(readable=False)
)
@assume_option
@expect_option
@json_option
def fleet(
    paths: tuple[str, ...], assume: tuple[str, ...], expect: str | None, as_json: bool
) -> None:
    """Group hosts by layout, and say how the odd ones differ.

    Each FILE is one host's snapshot or lspci output, or a folder of those. Exits 1 if a host is
    odd, else 2 if a file could not be read.
    """
    from pcietopo.output import terminal
    from pcietopo.output.progress import progress_bar
    from pcietopo.output.text.fleet import print_fleet

    with progress_bar() as progress:
        report = pcietopo.fleet(
            *paths, assume=parse_assume(assume), expect=expect, progress=progress
        )
    if as_json:
        print_json(report)
    else:
        console = terminal.make_console()
        print_fleet(console, report)
        terminal.print_missing(console, report.missing)
    sys.exit(report.exit_code)
