"""The output of NVIDIA's p2pBandwidthLatencyTest, in its old and new layouts."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from pcietopo.errors import InputError
from pcietopo.model.address import parse_address
from pcietopo.model.measurement import MeasuredGpu, MeasuredPair, Measurement

_DEVICE = re.compile(
    r"Device: (\d{1,4}), (.{0,200}), pciBusID: ([0-9a-f]+), pciDeviceID: ([0-9a-f]+), "
    r"pciDomainID: ?([0-9a-f]+)",
    re.IGNORECASE,
)
_ACCESS = re.compile(r"Device=(\d{1,4}) (CAN|CANNOT) Access Peer Device=(\d{1,4})")
_COLUMNS = re.compile(r"(D\\*D|GPU|CPU)((?: \d{1,4})+)")
_ROW = re.compile(r"(\d{1,4})((?: (?:\d{1,9}(?:\.\d+)?|-?nan|inf))+)")
# Matrices of reads, and those not named here, are passed over.
_FIELD_BY_TITLE = {
    "P2P Connectivity Matrix": "peer_access",
    "Unidirectional P2P=Disabled Bandwidth Matrix": "staged_gbs",
    "Unidirectional P2P=Enabled Bandwidth Matrix": "gbs",
    "Bidirectional P2P=Enabled Bandwidth Matrix": "two_way_gbs",
    "P2P=Disabled Latency Matrix": "staged_latency_us",
    "P2P=Enabled Latency Matrix": "latency_us",
}


@dataclass
class _Run:
    gpus: dict[int, MeasuredGpu] = field(default_factory=dict)
    cells: defaultdict[tuple[int, int], dict[str, Any]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    matrices: set[str] = field(default_factory=set)

    def measurement(self, source: str) -> Measurement:
        numbers = sorted({*self.gpus, *(number for pair in self.cells for number in pair)})
        return Measurement(
            source=source,
            gpus={number: self.gpus.get(number, MeasuredGpu()) for number in numbers},
            pairs=tuple(
                MeasuredPair(src=src, dst=dst, **facts)
                for (src, dst), facts in self.cells.items()
                if src != dst
            ),
        )


def parse_p2p_test(text: str, name: str) -> list[Measurement]:
    """One measurement for each run in the file."""
    runs = [_Run()]
    matrix: str | None = None
    columns: list[int] = []
    for number, raw in enumerate(text.split("\n"), start=1):
        line = " ".join(raw.split())
        if device := _DEVICE.search(line):
            if runs[-1].cells or int(device[1]) in runs[-1].gpus:
                runs.append(_Run())
            address = parse_address(f"{device[5]}:{device[3]}:{device[4]}")
            runs[-1].gpus[int(device[1])] = MeasuredGpu(address=address, name=device[2])
        elif access := _ACCESS.search(line):
            runs[-1].cells[int(access[1]), int(access[3])]["peer_access"] = access[2] == "CAN"
        elif "P2P" in line and "Matrix" in line:
            title = line.replace("(P2P Writes) ", "")
            matrix = next((f for known, f in _FIELD_BY_TITLE.items() if known in title), None)
            columns = []
            if matrix in runs[-1].matrices:
                runs.append(_Run(gpus=dict(runs[-1].gpus)))
            runs[-1].matrices.update([matrix] if matrix else [])
        elif heading := _COLUMNS.fullmatch(line):
            # The CPU's table times the launch of a copy, not the copy.
            columns = [] if heading[1] == "CPU" else [int(n) for n in heading[2].split()]
        elif matrix and re.match("[0-9]{1,4} ", line) and int(line.split()[0]) in columns:
            _read_row(line, columns, matrix, runs[-1], f"{name}, line {number}", text.endswith(raw))
    runs = [run for run in runs if run.gpus or run.cells]
    if not runs:
        raise InputError(
            f"{name}: this is not the output of p2pBandwidthLatencyTest. Save that CUDA "
            "sample's whole output; a machine's lspci or snapshot goes after --from."
        )
    return [
        run.measurement(name if len(runs) == 1 else f"{name}, run {count}")
        for count, run in enumerate(runs, start=1)
    ]


def _read_row(
    line: str, columns: list[int], matrix: str, run: _Run, where: str, is_last: bool
) -> None:
    row = _ROW.fullmatch(line)
    values = row[2].split() if row else []
    # The last line of a file that was cut short may end inside a number.
    if is_last and (len(values) != len(columns) or not re.search(r"(\.\d\d| [01])$", line)):
        return
    if row is None or len(values) != len(columns):
        raise InputError(
            f"{where}: a row that does not hold {len(columns)} numbers, so its cells cannot be "
            "matched to GPUs. Save the output again, unwrapped and unedited."
        )
    for column, value in zip(columns, values, strict=True):
        if value[0].isdigit():
            cell = value != "0" if matrix == "peer_access" else float(value)
            run.cells[int(row[1]), column].setdefault(matrix, cell)
