"""TensorRT in FP16. Two lanes copy on streams of their own, and take turns on one compute stream."""

import math
import platform
from contextlib import ExitStack
from types import ModuleType

import numpy as np

from runtime.backends.base import Backend, Lane, Shape, largest_plane
from runtime.backends.cache import CacheEntry
from runtime.backends.cuda import Gpu
from runtime.backends.tensorrt.engine import build_engine, import_tensorrt, log_of, profile_shapes
from runtime.errors import BackendError
from runtime.model.file import INPUT, OUTPUT, Model


class _Engine:
    """A loaded engine with its one execution context. The GPU must be current for every call."""

    def __init__(self, library: ModuleType, gpu: Gpu, plan: bytes) -> None:
        self._gpu, self._log = gpu, log_of(library)
        self.stream = gpu.stream()
        self._shape: Shape = ()
        with self._log.listening():
            self._runtime = library.Runtime(self._log.receiver)
            self._engine = self._log.check(self._runtime.deserialize_cuda_engine(plan), "load the engine")
            self._context = self._log.check(self._engine.create_execution_context(), "allocate its memory")

    def enqueue(self, shape: Shape, source: int, target: int) -> None:
        with self._log.listening():
            if shape != self._shape:
                # A new shape may rewrite state that the running slab still reads.
                self._gpu.call("cuStreamSynchronize", self.stream)
                self._log.check(self._context.set_input_shape(INPUT, (1, 1, *shape)), f"take a slab of {shape}")
                self._shape = shape
            self._log.check(self._context.set_tensor_address(INPUT, source), "bind the slab")
            self._log.check(self._context.set_tensor_address(OUTPUT, target), "bind the logits")
            self._log.check(self._context.execute_async_v3(int(self.stream)), "run the engine")

    def output_shape(self) -> Shape:
        return tuple(self._context.get_tensor_shape(OUTPUT))[1:]

    def close(self) -> None:
        with self._gpu.current():
            self._gpu.call("cuStreamSynchronize", self.stream)
            del self._context, self._engine, self._runtime


class _PinnedLane(Lane):
    def __init__(self, gpu: Gpu, engine: _Engine, inputs: int, outputs: int) -> None:
        self._gpu, self._engine = gpu, engine
        self._host_in, self._host_out = gpu.pinned_floats(inputs), gpu.pinned_floats(outputs)
        self._device_in, self._device_out = gpu.device_floats(inputs), gpu.device_floats(outputs)
        self._copies, self._uploaded, self._computed = gpu.stream(), gpu.event(), gpu.event()

    def input(self, shape: Shape) -> np.ndarray:
        self._slab = self._host_in[: math.prod(shape)].reshape(shape)
        return self._slab

    def start(self) -> None:
        call, slab, compute = self._gpu.call, self._slab, self._engine.stream
        with self._gpu.current():
            call("cuMemcpyHtoDAsync", self._device_in, slab.ctypes.data, slab.nbytes, self._copies)
            call("cuEventRecord", self._uploaded, self._copies)
            call("cuStreamWaitEvent", compute, self._uploaded, 0)
            self._engine.enqueue(slab.shape, self._device_in, self._device_out)
            call("cuEventRecord", self._computed, compute)
            call("cuStreamWaitEvent", self._copies, self._computed, 0)
            shape = self._engine.output_shape()
            logits = self._logits = self._host_out[: math.prod(shape)].reshape(shape)
            call("cuMemcpyDtoHAsync", logits.ctypes.data, self._device_out, logits.nbytes, self._copies)

    def wait(self) -> np.ndarray:
        with self._gpu.current():
            self._gpu.call("cuStreamSynchronize", self._copies)
        return self._logits


def open_backend(model: Model, index: int, threads: int | None, full_precision: bool) -> Backend:
    if full_precision:
        raise BackendError("its engines are FP16")
    library = import_tensorrt()
    # Asked before TensorRT is touched: without a device, creating its runtime can crash the process.
    with Gpu(index) as gpu:
        if gpu.capability < (7, 5):
            raise BackendError(f"TensorRT does not run on the {gpu.name}; use onnxruntime")
        if gpu.capability < (8, 0) and library.__name__ == "tensorrt_rtx":
            raise BackendError(f"TensorRT-RTX has no 3D convolutions on the {gpu.name}; use tensorrt or onnxruntime")
        max_plane = largest_plane(model, gpu.free_bytes(), 2)
        software = (library.__name__, library.__version__, platform.system(), platform.machine())
        entry = CacheEntry("engine", model.sha256, profile_shapes(model, max_plane), gpu.name, gpu.capability, software)
        if plan := entry.read():
            try:
                return _load(library, model, index, plan, max_plane)
            except BackendError:
                entry.discard()
        with gpu.current():
            plan = build_engine(library, model, max_plane, for_this_gpu=True)
        backend = _load(library, model, index, plan, max_plane)
        entry.write(plan)
        return backend


def _load(library: ModuleType, model: Model, index: int, plan: bytes, max_plane: int) -> Backend:
    slabs, (*_, side) = model.spec.slabs, profile_shapes(model, max_plane)[-1]
    with ExitStack() as resources:
        gpu = resources.enter_context(Gpu(index))
        with gpu.current():
            engine = _Engine(library, gpu, plan)
            resources.callback(engine.close)
            sizes = slabs.depth * side**2, len(model.spec.labels) * slabs.keep * side**2
            lanes = [_PinnedLane(gpu, engine, *sizes) for _ in range(2)]
        return Backend("tensorrt", f"cuda:{index}", "fp16", lanes, side, resources.pop_all()).verified(model)
