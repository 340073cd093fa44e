"""The few CUDA driver calls that the backends need."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from runtime.errors import BackendError
from runtime.support.optional import require


class Gpu:
    """One device. What is allocated through it lives until it is closed, or its `with` block ends."""

    def __init__(self, index: int) -> None:
        self.driver = require("cuda.bindings.driver", "cuda")
        self.index = index
        self.call("cuInit", 0)
        if index >= (count := self.call("cuDeviceGetCount")):
            raise BackendError(f"there is no cuda:{index}; this machine has {count} GPU(s)")
        device, attribute = self.call("cuDeviceGet", index), self.driver.CUdevice_attribute
        self.name = self.call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
        self.capability = (
            self.call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
            self.call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device),
        )
        self._context = self.call("cuDevicePrimaryCtxRetain", device)
        self._device, self._owned = device, ExitStack()

    def __enter__(self) -> "Gpu":
        return self

    def __exit__(self, *_: object) -> None:
        with self.current():
            self._owned.close()
        self.call("cuDevicePrimaryCtxRelease", self._device)

    @property
    def has_tensor_cores(self) -> bool:
        return self.capability >= (7, 0)

    def call(self, function: str, *arguments: object) -> Any:
        """The driver function's first result, if it has one."""
        status, *results = getattr(self.driver, function)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise BackendError(f"CUDA's {function} failed with {status.name}")
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's device, and give the host its own back afterwards."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def free_bytes(self) -> int:
        with self.current():
            return int(self.call("cuMemGetInfo"))

    def stream(self) -> Any:
        return self._own(
            "cuStreamDestroy", self.call("cuStreamCreate", self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        )

    def event(self) -> Any:
        return self._own(
            "cuEventDestroy", self.call("cuEventCreate", self.driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        )

    def device_floats(self, count: int) -> int:
        return int(self._own("cuMemFree", self.call("cuMemAlloc", 4 * count)))

    def pinned_floats(self, count: int) -> np.ndarray:
        address = self._own("cuMemFreeHost", self.call("cuMemAllocHost", 4 * count))
        return np.ctypeslib.as_array((ctypes.c_float * count).from_address(int(address)))

    def _own(self, release: str, handle: Any) -> Any:
        self._owned.callback(self.call, release, handle)
        return handle
