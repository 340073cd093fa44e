"""A GPU in host memory, behind the real bindings' names. It proves our side of each call, and no more.

Work on a stream runs only when something waits for it, so a missing wait shows as a wrong result.
"""

import ctypes
import inspect
import math
from collections import deque
from unittest.mock import create_autospec

import numpy as np


class FakeDriver:
    def __init__(self, real):
        self.capability, self.free_bytes, self.context_depth, self.retained = (8, 6), 8 * 2**30, 0, 0
        self.live, self._queues, self._recorded = {}, {}, {}
        self.module = _Names(real, self)

    def cuInit(self, flags): ...

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGet(self, index):
        return index

    def cuDeviceGetName(self, length, device):
        return b"Fake GPU\0  "

    def cuDeviceGetAttribute(self, attribute, device):
        return self.capability[attribute.name.endswith("MINOR")]

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return 1

    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def cuCtxPushCurrent(self, context):
        self.context_depth += 1

    def cuCtxPopCurrent(self):
        self.context_depth -= 1

    def cuMemGetInfo(self):
        return self.free_bytes

    def cuMemAlloc(self, size):
        assert self.context_depth
        memory = np.zeros(size, np.uint8)
        self.live[memory.ctypes.data] = memory
        return memory.ctypes.data

    def cuStreamCreate(self, flags):
        self._queues[handle := self.cuMemAlloc(1)] = deque()
        return handle

    def cuMemFree(self, handle):
        del self.live[handle]

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def cuEventRecord(self, event, stream):
        self._recorded[event] = stream, (marker := lambda: None)
        self.enqueue(stream, marker)

    def cuStreamWaitEvent(self, stream, event, flags):
        other, marker = self._recorded[event]
        self.enqueue(stream, lambda: self._run(other, lambda queue: marker in queue))

    def cuStreamSynchronize(self, stream):
        self._run(stream, bool)

    cuMemAllocHost, cuEventCreate, cuMemcpyDtoHAsync = cuMemAlloc, cuStreamCreate, cuMemcpyHtoDAsync
    cuMemFreeHost = cuStreamDestroy = cuEventDestroy = cuMemFree

    def enqueue(self, stream, work):
        assert self.context_depth
        self._queues[stream].append(work)

    def floats(self, address, shape):
        return self.live[address].view(np.float32)[: math.prod(shape)].reshape(shape)

    def _run(self, stream, unfinished):
        while unfinished(self._queues[stream]):
            self._queues[stream].popleft()()


class _Names:
    """The real module's types, and the fake's functions where the real module has one of that name and arity."""

    def __init__(self, real, fake):
        self._real, self._fake = real, fake

    def __getattr__(self, name):
        real = getattr(self._real, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            inspect.signature(real).bind(*arguments)
            return self._real.CUresult.CUDA_SUCCESS, getattr(self._fake, name)(*arguments)

        return call


def fake_runtime(library, driver, network, output_shape, names, configs):
    """A TensorRT runtime whose engines compute `network(plan, slab)`. Their runtime configurations go in `configs`."""

    def deserialize(plan):
        context, bound = create_autospec(library.IExecutionContext, instance=True), {}

        def execute(stream):
            slab, logits = (
                driver.floats(bound[names[0]], bound["shape"]),
                driver.floats(bound[names[1]], output_shape(bound["shape"])),
            )
            driver.enqueue(stream, lambda: np.copyto(logits, network(plan, slab)))
            return True

        context.set_input_shape.side_effect = lambda name, shape: bound.update(shape=shape) or name == names[0]
        context.set_tensor_address.side_effect = lambda name, address: bound.update({name: address}) or True
        context.get_tensor_shape.side_effect = lambda name: output_shape(bound["shape"])
        context.execute_async_v3.side_effect = execute
        engine = create_autospec(library.ICudaEngine, instance=True)
        engine.create_execution_context.return_value = context
        config = engine.create_runtime_config.return_value = create_autospec(library.IRuntimeConfig, instance=True)
        kernels = config.create_runtime_cache.return_value = create_autospec(library.IRuntimeCache, instance=True)
        kernels.serialize.return_value = b"kernels"
        configs.append(config)
        return None if plan == b"for another GPU" else engine

    runtime = create_autospec(library.Runtime, instance=True)
    runtime.deserialize_cuda_engine.side_effect = deserialize
    return lambda logger: runtime
