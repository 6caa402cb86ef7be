"""The command line: arguments in, one library call, output out.

Each command imports its output late, so that ``--help`` stays quick.
"""

import click

import pcietopo
from pcietopo.cli import looking, measuring, minding, planning
from pcietopo.cli.options import Program

_COMMANDS = (
    looking.show,
    looking.matrix,
    looking.explain,
    minding.check,
    minding.watch,
    measuring.probe,
    measuring.verify,
    minding.fix,
    looking.snapshot,
    minding.diff,
    planning.traffic,
    planning.pick,
    planning.export,
    planning.fleet,
)


@click.group(
    cls=Program, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(pcietopo.__version__, prog_name="pcietopo")
def main() -> None:
    """Find the PCIe topology, and how each GPU reaches the others.

    Start with `sudo pcietopo show`, or `pcietopo show --example switch-box`.
    """
