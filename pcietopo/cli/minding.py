"""The commands that look after a rig."""

import json
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace

import click

import pcietopo
from pcietopo.cli.options import (
    Source,
    completing,
    json_option,
    knowledge_options,
    parse_duration,
    source_options,
    split_lists,
    stopping_gently,
)
from pcietopo.cli.printing import print_json, print_report

_fail_on_option = click.option(
    "--fail-on",
    type=click.Choice(["error", "warning", "info"]),
    metavar="SEVERITY",
    default="error",
    help="The least that exits 1: error (the default), warning or info.",
)


def _rules() -> list[str]:
    from pcietopo.health.run import Policy

    return list(Policy().rules)


@click.command(epilog="Example: sudo pcietopo check --expect rig.toml")
@source_options
@knowledge_options
@click.option(
    "--only",
    multiple=True,
    metavar="RULES",
    shell_complete=completing(_rules),
    help="Run these, such as gpu-lost,lanes-lost.",
)
@click.option(
    "--skip",
    multiple=True,
    metavar="RULES",
    shell_complete=completing(_rules),
    help="Leave these out.",
)
@_fail_on_option
@click.option("--require-complete", is_flag=True, help="Exit 3 if any rule lacked its facts.")
@json_option
def check(
    source: Source,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    fail_on: str,
    require_complete: bool,
    as_json: bool,
) -> None:
    """Find bad links, lost GPUs and harmful settings.

    Exits 0 on a pass or warnings, 1 on an error, and 3 if too little could be checked. It needs no
    GPU driver.
    """
    from pcietopo.output.text.check import print_check

    topo = source.read()
    report = pcietopo.check(
        topo,
        only=split_lists(only),
        skip=split_lists(skip),
        fail_on=fail_on,
        require_complete=require_complete,
    )
    # Each unchecked rule says what it lacked, so the list of gaps would repeat that.
    shown = report if as_json else report.model_copy(update={"missing": topo.snapshot.missing})
    print_report(topo, shown, as_json, lambda out: print_check(out, report))
    sys.exit(report.exit_code)


@click.command(epilog="Example: pcietopo watch --duration 1h --expect rig.toml")
@source_options
@knowledge_options
@click.option(
    "--duration", metavar="TIME", callback=parse_duration, help="Stop after this, as in 10m."
)
@click.option(
    "--interval",
    metavar="TIME",
    callback=parse_duration,
    default="1",
    help="Seconds between readings.",
)
@_fail_on_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON event a line.")
def watch(
    source: Source, duration: float | None, interval: float, fail_on: str, as_json: bool
) -> None:
    """Follow links and errors while your own work runs.

    It ends, after --duration or on Ctrl-C, with a summary and the exit status of `check`.
    """
    from pcietopo.output import terminal
    from pcietopo.output.text import watch as watch_text

    topo, console = source.read(), terminal.make_console()
    watching = pcietopo.watch(
        topo, duration=duration, interval=interval, fail_on=fail_on, nvml=source.nvml
    )

    def tell(event: pcietopo.WatchEvent) -> None:
        if as_json:
            click.echo(json.dumps(event.model_dump(mode="json")))
        else:
            watch_text.print_event(console, event)

    if not as_json:
        terminal.print_provisos(console, topo._machine)
    table = nullcontext() if as_json else watch_text.live_table(console, watching)
    with suppress(KeyboardInterrupt), stopping_gently(), table:
        for event in watching:
            if event.event != "summary":
                tell(event)
    tell(summary := watching.summary())
    assert summary.check is not None
    sys.exit(summary.check.exit_code)


@click.command(epilog="Example: sudo pcietopo diff before.json")
@click.argument("old", type=click.Path(allow_dash=True, readable=False))
@click.argument("new", required=False, type=click.Path(allow_dash=True, readable=False))
@source_options
@knowledge_options
@json_option
def diff(source: Source, old: str, new: str | None, as_json: bool) -> None:
    """Say what changed between two readings of a machine.

    OLD and NEW are snapshots, or anything else that --from reads. Without NEW, this machine is
    read. Exits 1 on a change, and 3 if it finds none but could compare no link.
    """
    from pcietopo.output.text.diff import print_diff

    if new and (source.paths or source.example):
        raise pcietopo.UsageError("NEW and --from or --example name two machines: give one of them")
    before = replace(source, paths=(old,), example=None).read()
    after = (replace(source, paths=(new,)) if new else source).read()
    report = pcietopo.diff(before, after)
    print_report(after, report, as_json, lambda out: print_diff(out, report))
    sys.exit(report.exit_code)


@click.command(epilog="Example: pcietopo fix --example switch-box")
@source_options
@knowledge_options
@json_option
def fix(source: Source, as_json: bool) -> None:
    """Print the commands that make redirected pairs direct.

    It never runs them. Exits 3 where ACS could not be read.
    """
    from pcietopo.output.text.fix import fix_script

    topo = source.read()
    report = pcietopo.fix(topo)
    if as_json:
        print_json(report)
    else:
        click.echo(fix_script(topo._machine, report), nl=False)
    sys.exit(report.exit_code)
