"""lspci output: listings in text and hex, and trees. One file may hold any mix of them."""

from pcietopo.model.snapshot import Snapshot
from pcietopo.sources.lspci.listing import parse_listing
from pcietopo.sources.lspci.tree import parse_tree
from pcietopo.sources.merge import merge


def parse_lspci(text: str, name: str) -> Snapshot:
    lines = text.split("\n")
    devices = (*parse_listing(lines), *parse_tree(lines))
    return merge([(name, Snapshot(devices=devices))])
