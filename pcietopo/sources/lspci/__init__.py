"""lspci output: listings in text and hex, and trees. One file may hold any mix of them."""

from pcietopo.errors import InputError
from pcietopo.model.snapshot import Snapshot
from pcietopo.sources.lspci.listing import parse_listing
from pcietopo.sources.lspci.tree import looks_like_tree, parse_tree
from pcietopo.sources.merge import merge


def parse_lspci(text: str, name: str) -> Snapshot:
    lines = text.split("\n")
    devices = (*parse_listing(lines), *parse_tree(lines))
    if not devices and looks_like_tree(text):
        raise InputError(
            f"{name}: this is part of an lspci tree, without the lines that name its root buses. "
            "Give the whole output of `lspci -tvnn`, or better of `sudo lspci -Dvvvnnxxxx`."
        )
    return merge([(name, Snapshot(devices=devices))])
