"""The command line: arguments in, one library call, output out."""

from pcietopo.cli.commands import main

__all__ = ["main"]
