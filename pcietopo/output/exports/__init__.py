"""The kinds of file that ``export`` writes. Each writer returns the text, and notes on it."""

from collections.abc import Callable

from pcietopo.output.exports.rig import rig_text
from pcietopo.topology.machine import Machine

EXPORTS: dict[str, Callable[[Machine], tuple[str, list[str]]]] = {"rig": rig_text}
