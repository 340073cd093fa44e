"""The few CUDA driver calls that the backends need, and a lane whose copies overlap the other's work."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from runtime.backends.base import AbsentError, Lane
from runtime.backends.network import Shape
from runtime.errors import BackendError
from runtime.support.optional import require


class Gpu:
    """One device. What is allocated through it lives until it is closed, or its `with` block ends."""

    def __init__(self, index: int) -> None:
        self.driver = require("cuda.bindings.driver", "cuda")
        self.index = index
        self.call("cuInit", 0)
        if index >= (count := self.call("cuDeviceGetCount")):
            raise AbsentError(f"there is no cuda:{index}; this machine has {count} GPU(s)")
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
            is_absent = status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")
            raise (AbsentError if is_absent else BackendError)(f"CUDA's {function} failed with {status.name}")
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

    def floats(self, *, pinned: bool = False) -> "Floats":
        floats = Floats(self, *(("cuMemAllocHost", "cuMemFreeHost") if pinned else ("cuMemAlloc", "cuMemFree")))
        self._owned.callback(floats.free)
        return floats

    def _own(self, release: str, handle: Any) -> Any:
        self._owned.callback(self.call, release, handle)
        return handle


class Floats:
    """A buffer that grows to the largest shape that it is asked for. The GPU must be current, and done with it."""

    def __init__(self, gpu: Gpu, allocate: str, release: str) -> None:
        self._gpu, self._allocate, self._release = gpu, allocate, release
        self._address = self._count = 0

    def address(self, shape: Shape) -> int:
        if (count := math.prod(shape)) > self._count:
            self.free()
            self._address, self._count = int(self._gpu.call(self._allocate, 4 * count)), count
        return self._address

    def array(self, shape: Shape) -> np.ndarray:
        """For a pinned buffer only."""
        address = self.address(shape)
        whole = np.ctypeslib.as_array((ctypes.c_float * self._count).from_address(address))
        return whole[: math.prod(shape)].reshape(shape)

    def free(self) -> None:
        if self._count:
            self._count = 0
            self._gpu.call(self._release, self._address)


# Queues the graph on an input of this shape at this address on the GPU, and says the same of its output.
Enqueue = Callable[[Shape, int], tuple[Shape, int]]


class PinnedLane(Lane):
    """Copies on a stream of its own, and takes turns with the other lanes on the `compute` stream."""

    def __init__(self, gpu: Gpu, compute: Any, enqueue: Enqueue) -> None:
        self._gpu, self._compute, self._enqueue = gpu, compute, enqueue
        self._host_in, self._host_out, self._device_in = gpu.floats(pinned=True), gpu.floats(pinned=True), gpu.floats()
        self._copies, self._uploaded, self._computed = gpu.stream(), gpu.event(), gpu.event()

    def input(self, shape: Shape) -> np.ndarray:
        with self._gpu.current():
            self._slab = self._host_in.array(shape)
        return self._slab

    def start(self) -> None:
        call, slab = self._gpu.call, self._slab
        with self._gpu.current():
            source = self._device_in.address(slab.shape)
            call("cuMemcpyHtoDAsync", source, slab.ctypes.data, slab.nbytes, self._copies)
            call("cuEventRecord", self._uploaded, self._copies)
            call("cuStreamWaitEvent", self._compute, self._uploaded, 0)
            shape, target = self._enqueue(slab.shape, source)
            call("cuEventRecord", self._computed, self._compute)
            call("cuStreamWaitEvent", self._copies, self._computed, 0)
            output = self._output = self._host_out.array(shape[1:])
            call("cuMemcpyDtoHAsync", output.ctypes.data, target, output.nbytes, self._copies)

    def wait(self) -> np.ndarray:
        with self._gpu.current():
            self._gpu.call("cuStreamSynchronize", self._copies)
        return self._output
