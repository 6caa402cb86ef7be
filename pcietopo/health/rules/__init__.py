"""The rules of ``check``, by subject. Importing a module registers its rules."""

from pcietopo.health.rules import (
    cards,
    errors,
    expected,
    expected_links,
    expected_routes,
    kernel_options,
    links,
    peers,
)

__all__ = [
    "cards",
    "errors",
    "expected",
    "expected_links",
    "expected_routes",
    "kernel_options",
    "links",
    "peers",
]
