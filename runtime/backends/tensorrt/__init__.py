"""TensorRT in FP16. Two lanes copy on streams of their own, and take turns on one compute stream."""

import math
import platform
from contextlib import ExitStack
from types import ModuleType

import numpy as np

from runtime.backends.base import Backend, Lane, largest_plane
from runtime.backends.cache import CacheEntry
from runtime.backends.cuda import Gpu
from runtime.backends.network import Network, Shape, as_batch, input_shapes
from runtime.backends.tensorrt.engine import build_engine, import_tensorrt, log_of
from runtime.errors import BackendError


class _Engine:
    """A loaded engine with its one execution context. The GPU must be current for every call."""

    def __init__(self, library: ModuleType, gpu: Gpu, plan: bytes, names: tuple[str, str]) -> None:
        self._input, self._output = names
        self._gpu, self._log = gpu, log_of(library)
        self.stream = gpu.stream()
        self._shape: Shape = ()
        with self._log.listening():
            self._runtime = library.Runtime(self._log.receiver)
            self._engine = self._log.check(self._runtime.deserialize_cuda_engine(plan), "load the engine")
            self._context = self._log.check(self._engine.create_execution_context(), "allocate its memory")

    def output_shape(self, shape: Shape) -> Shape:
        """Get ready for inputs of this shape."""
        if shape != self._shape:
            # A new shape may rewrite state that the running slab still reads.
            self._gpu.call("cuStreamSynchronize", self.stream)
            with self._log.listening():
                self._log.check(self._context.set_input_shape(self._input, as_batch(shape)), f"take a slab of {shape}")
            self._shape = shape
        return tuple(self._context.get_tensor_shape(self._output))[1:]

    def enqueue(self, source: int, target: int) -> None:
        with self._log.listening():
            self._log.check(self._context.set_tensor_address(self._input, source), "bind the slab")
            self._log.check(self._context.set_tensor_address(self._output, target), "bind the logits")
            self._log.check(self._context.execute_async_v3(int(self.stream)), "run the engine")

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
            shape = self._engine.output_shape(slab.shape)
            self._engine.enqueue(self._device_in, self._device_out)
            call("cuEventRecord", self._computed, compute)
            call("cuStreamWaitEvent", self._copies, self._computed, 0)
            logits = self._logits = self._host_out[: math.prod(shape)].reshape(shape)
            call("cuMemcpyDtoHAsync", logits.ctypes.data, self._device_out, logits.nbytes, self._copies)

    def wait(self) -> np.ndarray:
        with self._gpu.current():
            self._gpu.call("cuStreamSynchronize", self._copies)
        return self._logits


def open_backend(network: Network, index: int, threads: int | None, full_precision: bool) -> Backend:
    if full_precision:
        raise BackendError("its engines are FP16")
    library = import_tensorrt()
    # Asked before TensorRT is touched: without a device, creating its runtime can crash the process.
    with Gpu(index) as gpu:
        if gpu.capability < (7, 5):
            raise BackendError(f"TensorRT does not run on the {gpu.name}; use onnxruntime")
        if gpu.capability < (8, 0) and library.__name__ == "tensorrt_rtx":
            raise BackendError(f"TensorRT-RTX has no 3D convolutions on the {gpu.name}; use tensorrt or onnxruntime")
        max_plane = largest_plane(network, gpu.free_bytes(), 2)
        graph = network.graph("fp16")
        shapes, names = input_shapes(network, graph, max_plane), (graph.graph.input[0].name, graph.graph.output[0].name)
        software = (library.__name__, library.__version__, platform.system(), platform.machine())
        entry = CacheEntry("engine", network.sha256, shapes, gpu.name, gpu.capability, software)
        if plan := entry.read():
            try:
                return _load(library, network, index, plan, names, shapes[-1])
            except BackendError:
                entry.discard()
        with gpu.current():
            plan = build_engine(library, network, max_plane, for_this_gpu=True)
        backend = _load(library, network, index, plan, names, shapes[-1])
        entry.write(plan)
        return backend


def _load(
    library: ModuleType, network: Network, index: int, plan: bytes, names: tuple[str, str], largest: Shape
) -> Backend:
    with ExitStack() as resources:
        gpu = resources.enter_context(Gpu(index))
        with gpu.current():
            engine = _Engine(library, gpu, plan, names)
            resources.callback(engine.close)
            sizes = math.prod(largest), math.prod(engine.output_shape(largest))
            lanes = [_PinnedLane(gpu, engine, *sizes) for _ in range(2)]
        return Backend("tensorrt", f"cuda:{index}", "fp16", lanes, largest[-1], resources.pop_all()).verified(network)
