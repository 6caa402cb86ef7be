"""The answers of the commands that look after a rig. Their fields are those of ``--json``."""

from typing import Any, Literal

from pcietopo.model.record import Record
from pcietopo.model.results import Link, Pair, Report

Severity = Literal["info", "warning", "error"]
Status = Literal["pass", "warn", "fail", "unknown"]


class Finding(Record):
    rule: str
    severity: Severity
    devices: list[str]
    message: str
    advice: str
    splitter: str | None = None


class Unchecked(Record):
    rule: str
    reason: str


class CheckReport(Report):
    """``check --json``."""

    status: Status
    complete: bool
    findings: list[Finding]
    unchecked: list[Unchecked]

    @property
    def exit_code(self) -> int:
        """0 for ``pass`` and ``warn``, 1 for ``fail``, 3 for ``unknown``."""
        return {"fail": 1, "unknown": 3}.get(self.status, 0)


class WatchedGpu(Record):
    """One GPU since the watch began."""

    index: int
    address: str
    name: str
    label: str | None
    slot: str | None
    state: str | None
    busy: bool | None
    link: Link
    best_gen: int | None
    best_width: int | None
    retrains: int
    errors: int | None
    errors_per_hour: float | None


class WatchEvent(Report):
    """One line of ``watch --json``."""

    event: Literal["start", "link", "errors", "lost", "removed", "added", "back", "summary"]
    time: str
    elapsed_s: float
    message: str
    gpus: list[WatchedGpu]
    check: CheckReport | None = None


class Change(Record):
    kind: Literal[
        "added", "lost", "back", "moved", "replaced", "link", "acs", "iommu", "route", "fault"
    ]
    devices: list[str]
    message: str
    old: Any = None
    new: Any = None


class DiffReport(Report):
    """``diff --json``."""

    changes: list[Change]
    links_compared: int
    notes: list[str]

    @property
    def exit_code(self) -> int:
        """1 on a change; 3 where none was found, but no GPU's link was read both times."""
        return 1 if self.changes else 0 if self.links_compared else 3


class FixReport(Report):
    """``fix --json``."""

    complete: bool
    ports: list[str]
    commands: list[str]
    undo: list[str]
    kernel_option: str | None
    overridden_by: list[str]
    iommu_option: str | None
    isolation: str | None
    warnings: list[str]
    notes: list[str]
    before: list[Pair]
    after: list[Pair]

    @property
    def exit_code(self) -> int:
        """3 where ACS could not be read, so that more may need fixing."""
        return 0 if self.complete else 3


class ExportReport(Report):
    """``export --json``. ``text`` is the file."""

    kind: str
    text: str
    notes: list[str]
