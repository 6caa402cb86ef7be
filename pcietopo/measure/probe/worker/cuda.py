"""CUDA's driver API, which comes with the driver itself."""

from ctypes import byref, c_char_p, c_int, c_size_t, c_uint
from typing import ClassVar

from pcietopo.measure.probe.worker.backend import POINTER, Backend, Signature


class Cuda(Backend):
    # Without _v2 these names are the old ABI, with 32-bit sizes. cuEventElapsedTime is the
    # exception: its _v2 is only in drivers from 2025 on.
    CALLS: ClassVar[dict[str, Signature]] = {
        "init": ("cuInit", c_uint),
        "count": ("cuDeviceGetCount", POINTER),
        "handle": ("cuDeviceGet", POINTER, c_int),
        "bus_id": ("cuDeviceGetPCIBusId", c_char_p, c_int, c_int),
        "name": ("cuDeviceGetName", c_char_p, c_int, c_int),
        "context": ("cuDevicePrimaryCtxRetain", POINTER, c_int),
        "make_current": ("cuCtxSetCurrent", POINTER),
        "memory": ("cuMemGetInfo_v2", POINTER, POINTER),
        "allocate": ("cuMemAlloc_v2", POINTER, c_size_t),
        "free": ("cuMemFree_v2", POINTER),
        "allocate_pinned": ("cuMemHostAlloc", POINTER, c_size_t, c_uint),
        "free_pinned": ("cuMemFreeHost", POINTER),
        "can_access": ("cuDeviceCanAccessPeer", POINTER, c_int, c_int),
        "enable_peer": ("cuCtxEnablePeerAccess", POINTER, c_uint),
        "disable_peer": ("cuCtxDisablePeerAccess", POINTER),
        "new_stream": ("cuStreamCreate", POINTER, c_uint),
        "new_event": ("cuEventCreate", POINTER, c_uint),
        "record": ("cuEventRecord", POINTER, POINTER),
        "wait": ("cuStreamWaitEvent", POINTER, POINTER, c_uint),
        "query": ("cuEventQuery", POINTER),
        "elapsed": ("cuEventElapsedTime", POINTER, POINTER, POINTER),
        "to_device": ("cuMemcpyHtoDAsync_v2", POINTER, POINTER, c_size_t, POINTER),
        "to_host": ("cuMemcpyDtoHAsync_v2", POINTER, POINTER, c_size_t, POINTER),
        "peer": ("cuMemcpyPeerAsync", POINTER, POINTER, POINTER, POINTER, c_size_t, POINTER),
    }
    STAGES_WITH_ACCESS_OFF = True

    def __init__(self) -> None:
        self._contexts: dict[int, int] = {}
        super().__init__(["libcuda.so.1"])

    def error_name(self, code: int) -> str | None:
        name = c_char_p()
        self.library.cuGetErrorName(c_int(code), byref(name))
        return name.value.decode(errors="replace") if name.value else None

    def handle(self, device: int) -> int:
        return int(self.get("handle", c_int, device))

    def owner(self, device: int) -> int:
        if device not in self._contexts:
            self._contexts[device] = self.get("context", POINTER, self.handle(device))
        return self._contexts[device]

    def make_current(self, device: int) -> None:
        self.call("make_current", self.owner(device))

    def new_event(self) -> int:
        return int(self.get("new_event", POINTER, 0))

    def copy_to_device(self, dst: int, host: int, size: int, stream: int) -> None:
        self.call("to_device", dst, host, size, stream)

    def copy_to_host(self, host: int, src: int, size: int, stream: int) -> None:
        self.call("to_host", host, src, size, stream)
