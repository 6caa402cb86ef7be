"""What a benchmark found, whichever tool made it."""

from pcietopo.model.record import Address, Record


class MeasuredGpu(Record):
    address: Address | None = None
    name: str | None = None


class MeasuredPair(Record):
    """Copies from ``src`` to ``dst``, which are the benchmark's own GPU numbers."""

    src: int
    dst: int
    peer_access: bool | None = None
    gbs: float | None = None
    """One way, with peer access asked for."""
    staged_gbs: float | None = None
    two_way_gbs: float | None = None
    """Both directions at once, added up."""
    latency_us: float | None = None
    staged_latency_us: float | None = None


class Measurement(Record):
    """One run of a benchmark."""

    source: str
    gpus: dict[int, MeasuredGpu]
    pairs: tuple[MeasuredPair, ...]
