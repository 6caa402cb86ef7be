"""All that was read about one machine. Everything downstream is a pure function of this."""

import re
from typing import Annotated, Final, Literal

from pydantic import Field

from pcietopo.model.device import Device, LinkEnd, Natural
from pcietopo.model.record import Address, HexId, Missing, Record

SNAPSHOT_FORMAT: Final = "pcietopo-snapshot"
SNAPSHOT_VERSION: Final = 2

PeerStatus = Literal["ok", "chipset", "gpu", "topology", "registry", "unsupported"]


def cpu_numbers(cpu_list: str | None) -> list[int]:
    """From the kernel's form, such as ``0-7,16``."""
    spans = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", cpu_list or "")
    return [cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)]


class Cpu(Record):
    vendor: str | None = None
    family: int | None = None
    model: int | None = None
    name: str | None = None
    sockets: Natural | None = None
    cores_per_socket: Natural | None = None


class NumaNode(Record):
    id: Natural
    cpus: str | None = None
    socket: Natural | None = None


class FirmwareSlot(Record):
    """An SMBIOS record, true or not."""

    name: str
    address: Address
    in_use: bool | None = None


class Host(Record):
    hostname: str | None = None
    product: str | None = None
    kernel: str | None = None
    cmdline: str | None = None
    uptime_s: float | None = None
    cpu: Cpu = Cpu()
    numa_nodes: tuple[NumaNode, ...] | None = None
    guest: bool | None = None
    """What the CPU and firmware say. Emulated devices can still give a guest away."""
    container: bool | None = None
    slots: tuple[FirmwareSlot, ...] | None = None

    def kernel_options(self) -> list[str]:
        words = (self.cmdline or "").replace('"', "").split()
        # What follows "--" is for init.
        return words[: words.index("--")] if "--" in words else words

    def pci_options(self) -> list[str]:
        """What follows ``pci=`` on the kernel's command line, one by one."""
        words = self.kernel_options()
        return [part for word in words if word.startswith("pci=") for part in word[4:].split(",")]


class NvLink(Record):
    index: Natural
    active: bool
    remote: Address | None = None
    remote_kind: Literal["gpu", "cpu", "switch"] | None = None
    remote_unread: bool | None = None
    """True where the far end was not asked for, as opposed to not named."""
    speed_mbs: Natural | None = None
    version_code: int | None = None


class PeerAccess(Record):
    """The driver's answer for one GPU's access to ``peer``: ``ok``, or what forbids it."""

    peer: Address
    write: PeerStatus | None = None
    read: PeerStatus | None = None
    nvlink: PeerStatus | None = None
    smi_label: Annotated[str, Field(pattern="^(PIX|PXB|PHB|NODE|SYS|NV[1-9][0-9]?)$")] | None = None
    xgmi: bool | None = None
    xgmi_links: Natural | None = None
    xgmi_mbs: Natural | None = None


class DriverGpu(Record):
    """One GPU as its driver sees it. It may have no PCI function, as under WSL2."""

    address: Address
    vendor_id: HexId
    device_id: HexId | None = None
    index: Natural | None = None
    minor: Natural | None = None
    """Of /dev/nvidiaN, or of /dev/dri/renderDN."""
    name: str | None = None
    uuid: str | None = None
    numa_node: Natural | None = None
    local_cpus: str | None = None
    lost: bool = False
    performance_state: Natural | None = None
    link: LinkEnd = LinkEnd()
    pcie_replays: Natural | None = None
    bar1_bytes: Natural | None = None
    memory_bytes: Natural | None = None
    nvlinks: tuple[NvLink, ...] | None = None
    peers: tuple[PeerAccess, ...] = ()


class Snapshot(Record):
    """The facts about a machine, free of assumptions and verdicts."""

    format: Literal["pcietopo-snapshot"] = SNAPSHOT_FORMAT
    version: Literal[1, 2] = SNAPSHOT_VERSION
    """Each version has only added fields."""
    taken_at: str | None = None
    modelled: bool = False
    """True for a machine that was made up, such as the bundled examples."""
    host: Host = Host()
    devices: tuple[Device, ...] = ()
    driver_version: str | None = None
    driver_gpus: tuple[DriverGpu, ...] = ()
    missing: tuple[Missing, ...] = ()
    """What went wrong while reading. Gaps that the facts themselves show are not stored."""

    def to_json(self) -> str:
        """The text of a snapshot file, which ``load`` reads. What is unknown is left out."""
        return self.model_dump_json(indent=1, exclude_none=True) + "\n"
