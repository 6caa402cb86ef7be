"""lspci output: listings in text and hex, and trees. One file may hold any mix of them."""

import re

from pcietopo.errors import InputError
from pcietopo.model.snapshot import Snapshot
from pcietopo.sources.lspci.listing import parse_listing
from pcietopo.sources.lspci.tree import looks_like_tree, parse_tree
from pcietopo.sources.merge import merge

_PATH_WITHOUT_BUSES = re.compile(r"(?m)^[0-9a-f:]{5,14}\.[0-7]/[01][0-9a-f]\.[0-7][ /]")


def parse_lspci(text: str, name: str) -> Snapshot:
    if _PATH_WITHOUT_BUSES.search(text):
        raise InputError(f"{name}: `lspci -P` leaves out bus numbers. Run lspci without -P.")
    lines = text.split("\n")
    devices = (*parse_listing(lines), *parse_tree(lines))
    if not devices and looks_like_tree(text):
        raise InputError(
            f"{name}: this is part of an lspci tree, without the lines that name its root buses. "
            "Give the whole output of `lspci -tvnn`, or better of `sudo lspci -Dvvvnnxxxx`."
        )
    return merge([(name, Snapshot(devices=devices))])
