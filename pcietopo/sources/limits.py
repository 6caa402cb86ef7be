"""The most that an input may hold. Past these it is refused before it costs time or memory."""

from pcietopo.errors import InputError

MOST_BYTES = 256 << 20
MOST_FUNCTIONS = 65_536
MOST_GPUS = 1_024
MOST_NVLINKS = 64


def refuse_over(count: int, most: int, what: str, name: str) -> None:
    if count > most:
        raise InputError(
            f"{name}: over {most:,} {what}, which is more than one machine has. Give the output of "
            "one machine."
        )
