"""The matrices of ``nvidia-smi topo -m`` and ``topo -p2p``."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pcietopo.hardware.ids import NVIDIA
from pcietopo.model.address import gpu_placeholder
from pcietopo.model.record import Missing
from pcietopo.model.snapshot import DriverGpu, PeerAccess, Snapshot
from pcietopo.sources.limits import MOST_GPUS, refuse_over

_ROW = re.compile(r"GPU(\d{1,5})[ \t]+((?:X|OK|[A-Z]{1,4}\d{0,2})\b(?<!GPU\d)(?<!GPU\d\d).*)")
_HEADER = re.compile(r"GPU0(?:[ \t]+GPU\d+)*(?=[ \t]+(?:NIC|mlx|CPU)|[ \t]*\n)")
_COMMAND = re.compile(r"topo +--?p2p(?:status)? +([rwnap])\b")
_LABEL = re.compile("PIX|PXB|PHB|NODE|SYS|SOC|NV[1-9][0-9]?")
_STATUS = {
    "OK": "ok",
    "CNS": "chipset",
    "GNS": "gpu",
    "TNS": "topology",
    "DR": "registry",
    "NS": "unsupported",
}
_CAPABILITIES = {"r": "read", "w": "write", "n": "nvlink", "p": "write"}

Cells = defaultdict[tuple[int, int], dict[str, Any]]


def parse_topo(text: str, name: str) -> Snapshot:
    cells: Cells = defaultdict(dict)
    gpus: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    gaps = []
    for count, capability, rows in _tables(text):
        refuse_over(count, MOST_GPUS, "GPUs", name)
        for index in range(count):
            gpus[index] |= _affinity(rows.get(index, [])[count:])
        if len(rows) < count:
            gaps.append(
                Missing(what=f"some rows of nvidia-smi's matrix in {name}", remedy="give it whole")
            )
        words = {
            (a, b): word for a, row in rows.items() for b, word in enumerate(row[:count]) if a != b
        }
        for (src, dst), word in words.items():
            if _LABEL.fullmatch(word):
                label = {"smi_label": word.replace("SOC", "SYS")}
                for way in ((src, dst), (dst, src)):
                    cells[way] |= label
            else:
                cells[src, dst] |= _access(word, capability)
        if capability is None and "NS" in words.values():
            gaps.append(
                Missing(
                    what=f"what NS means in {name}: `topo -p2p` does not say what it was asked",
                    remedy="keep the command line, `nvidia-smi topo -p2p w`, above its output",
                )
            )
    peers = defaultdict(list)
    for (src, dst), facts in sorted(cells.items()):
        # CUDA gives peer access only where reads work too.
        write = facts.get("write") or facts.get("read")
        peers[src].append(PeerAccess(peer=gpu_placeholder(dst), **facts | {"write": write}))
    found = (
        DriverGpu(
            address=gpu_placeholder(n), vendor_id=NVIDIA, index=n, peers=tuple(peers[n]), **more
        )
        for n, more in gpus.items()
    )
    return Snapshot(driver_gpus=tuple(found), missing=tuple(gaps))


def _tables(text: str) -> Iterator[tuple[int, str | None, dict[int, list[str]]]]:
    """The number of GPUs, the capability that the command above it asked for, and whole rows."""
    headers = [h for h in _HEADER.finditer(text) if not text[: h.start()][-1:].isalnum()][:100]
    start = 0
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        count = len(header[0].split())
        asked = _COMMAND.findall(text, max(start, header.start() - 300), header.start())
        rows: dict[int, list[str]] = {}
        body = text[header.end() : following.start() if following else header.end() + (8 << 20)]
        for line in body.split("\n", 2 * count + 2)[1 : 2 * count + 2]:
            row = _ROW.fullmatch(line.strip())
            words = row[2].split() if row else []
            # Cut inside its last cell, NV18 would read as NV1.
            is_cut = len(words) == count and words[-1].startswith("NV") and text.endswith(line)
            if (
                row
                and len(words) >= count > int(row[1])
                and words[int(row[1])] == "X"
                and not is_cut
            ):
                rows.setdefault(
                    int(row[1]),
                    words if not text.endswith(line) or len(words) == count else words[:-1],
                )
        start = header.end()
        if rows:
            yield count, asked[-1] if asked else None, rows


def _affinity(words: list[str]) -> dict[str, Any]:
    """After the NICs' columns come the CPUs, and in newer releases the NUMA node."""
    cpus, numa, *_ = [*(w for w in words if not _LABEL.fullmatch(w)), "", ""]
    if not re.fullmatch("[0-9,-]{1,200}", cpus):
        return {}
    return {
        "local_cpus": cpus,
        "numa_node": int(numa) if re.fullmatch("[0-9]{1,4}", numa) else None,
    }


def _access(word: str, capability: str | None) -> dict[str, str]:
    """Asked for atomics or NVLink, it says NS of pairs that copy well. The rest mean one thing."""
    if word not in _STATUS or (capability is None and word == "NS") or capability == "a":
        return {}
    return {_CAPABILITIES[capability or "w"]: _STATUS[word]}
