"""Matching a benchmark's GPUs to a machine's, and refusing one from another machine."""

import re

from pcietopo.errors import InputError
from pcietopo.hardware.ids import NVIDIA
from pcietopo.model.address import short_address
from pcietopo.model.measurement import MeasuredGpu, Measurement
from pcietopo.topology.machine import Machine
from pcietopo.topology.paths import Endpoint

# "RTX 4090", "A100", "H100L": but not "80GB", nor a board code such as "PG509-210".
_MODEL_NUMBER = re.compile(r"(?<![A-Z0-9])(?<!PG\d{3}-)(?!PG)([A-Z]{0,2}\d{1,4})(?!\d| ?GB|G\b)")


def has_addresses(measurement: Measurement) -> bool:
    return any(gpu.address for gpu in measurement.gpus.values())


def join_gpus(machine: Machine, measurement: Measurement) -> dict[int, Endpoint]:
    """By bus id, since CUDA numbers GPUs fastest first. By index only where there are none."""
    gpus = list(machine.gpus.values())
    if has_addresses(measurement):
        return {
            number: _find(machine, measurement.source, number, gpu)
            for number, gpu in measurement.gpus.items()
        }
    if list(measurement.gpus) != list(range(len(gpus))):
        raise InputError(
            f"{measurement.source}: it has no bus ids, and {len(measurement.gpus)} GPUs where "
            f"this machine has {len(gpus)}. Give the whole output, with its Device lines."
        )
    return dict(enumerate(gpus))


def _find(machine: Machine, source: str, number: int, measured: MeasuredGpu) -> Endpoint:
    if measured.address is None:
        raise InputError(f"{source}: its GPU {number} has no bus id. Give the whole output.")
    gpu = machine.gpus.get(measured.address)
    if gpu is None:
        places = ", ".join(map(short_address, machine.gpus))
        ours = f"this machine's GPUs are at {places}" if places else "this machine shows no GPU"
    else:
        record = machine.records[machine.index_of[gpu.address]]
        if not _is_other_model(gpu, record.name, measured.name or ""):
            return gpu
        ours = f"this machine's GPU there is: {record.name}"
    raise InputError(
        f"{source} is from another machine: its GPU {number} ({measured.name}) is at "
        f"{short_address(measured.address)}, but {ours}. Name the machine that ran it with --from."
    )


def _is_other_model(gpu: Endpoint, our_name: str, their_name: str) -> bool:
    """Drivers and databases spell names differently, so only model numbers are compared."""
    device = gpu.node.device
    if device.vendor_id not in (NVIDIA, None):
        return True
    # A card that no database names is known by its ids, or by its chip, such as "GH100".
    if device.ids in our_name or re.fullmatch(r"NVIDIA (G[A-Z]|TU|AD)[12]0[0-9][A-Z]*", our_name):
        return False
    ours, theirs = (set(_MODEL_NUMBER.findall(name.upper())) for name in (our_name, their_name))
    if ours & theirs and "RTX" in our_name and "RTX" in their_name:
        # Three generations of workstation cards are all an "RTX 6000".
        return any((word in our_name) != (word in their_name) for word in ("Quadro", "Ada", "PRO"))
    return bool(ours and theirs and not ours & theirs)
