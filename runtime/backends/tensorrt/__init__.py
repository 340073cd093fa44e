"""TensorRT, in FP16 unless FP32 is asked for."""

import platform
from contextlib import ExitStack
from functools import partial
from types import ModuleType

from runtime.backends.base import AbsentError, Backend, BuildError, blamed_on, largest_plane
from runtime.backends.cache import CacheEntry
from runtime.backends.cuda import Gpu, PinnedLane
from runtime.backends.network import Network, input_shapes
from runtime.backends.tensorrt.engine import RTX, build_engine, import_tensorrt
from runtime.backends.tensorrt.execution import Execution, Usage
from runtime.errors import BackendError
from runtime.model.file import Precision

# With this many weights a scan takes seconds, which repays waiting for the kernels of its shape.
LONG_JOB_WEIGHTS = 8_000_000


def open_backend(network: Network, index: int, threads: int | None, full_precision: bool) -> Backend:
    library = import_tensorrt()
    precision: Precision = "fp32" if full_precision else "fp16"
    element_bytes = 4 if full_precision else 2
    # Asked before TensorRT is touched: without a device, creating its runtime can crash the process.
    with Gpu(index) as gpu:
        if gpu.capability < (7, 5):
            raise AbsentError(f"TensorRT does not run on the {gpu.name}; use onnxruntime")
        if gpu.capability < (8, 0) and library.__name__ == RTX:
            raise AbsentError(f"TensorRT-RTX has no 3D convolutions on the {gpu.name}; use tensorrt or onnxruntime")
        graph, max_plane = network.graph(precision), largest_plane(network, gpu.free_bytes(), element_bytes)
        shapes = input_shapes(network, graph, max_plane)
        software = (library.__name__, library.__version__, platform.system(), platform.machine())
        key = (network.sha256, precision, shapes, gpu.name, gpu.capability, software)
        usage = Usage(
            input=graph.graph.input[0].name,
            output=graph.graph.output[0].name,
            kernels=CacheEntry("kernels", *key),
            is_long_job=shapes[0] == shapes[-1] or graph.ByteSize() > LONG_JOB_WEIGHTS * element_bytes,
        )
        load = partial(_load, library, network, index, usage=usage, precision=precision, max_plane=shapes[-1][-1])
        entry = CacheEntry("engine", *key)
        if plan := entry.read():
            try:
                return load(plan)
            except BackendError:
                entry.discard()
                usage.kernels.discard()
        try:
            with blamed_on("tensorrt"):
                with gpu.current():
                    plan = build_engine(library, network, max_plane, for_this_gpu=True, precision=precision)
                backend = load(plan)
        except BackendError as error:
            raise BuildError(str(error)) from error
        entry.write(plan)
        return backend


def _load(
    library: ModuleType, network: Network, index: int, plan: bytes, *, usage: Usage, precision: str, max_plane: int
) -> Backend:
    with ExitStack() as on_failure:
        gpu = on_failure.enter_context(Gpu(index))
        with gpu.current():
            execution = Execution(library, gpu, plan, usage)
            on_failure.callback(execution.close)
            lanes = [PinnedLane(gpu, execution.stream, partial(execution.enqueue, gpu.floats())) for _ in range(2)]
        resources = on_failure.pop_all()
    backend = Backend("tensorrt", f"cuda:{index}", precision, lanes, max_plane, resources).verified(network)
    # Kernels are kept only once they have proved right: now, in case it is never closed, and again with all shapes.
    execution.keep_kernels()
    resources.callback(execution.keep_kernels)
    return backend
