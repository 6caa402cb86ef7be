"""What more than one export has to say of its file."""

from collections.abc import Iterable

from pcietopo.model.address import is_placeholder


def placeholder_notes(addresses: Iterable[str]) -> list[str]:
    if not any(map(is_placeholder, addresses)):
        return []
    return ["Addresses that start with fff are only ids: the input does not give the real ones."]
