"""Running a TensorRT engine."""

from types import ModuleType
from typing import Any, NamedTuple

from runtime.backends.cache import CacheEntry
from runtime.backends.cuda import Floats, Gpu
from runtime.backends.network import Shape, as_batch
from runtime.backends.tensorrt.engine import RTX, log_of


class Usage(NamedTuple):
    """The graph's tensor names; and for TensorRT-RTX, where its kernels are kept and whether to wait for the best."""

    input: str
    output: str
    kernels: CacheEntry
    is_long_job: bool


class Execution:
    """A loaded engine with its one execution context. The GPU must be current, except to close it."""

    def __init__(self, library: ModuleType, gpu: Gpu, plan: bytes, usage: Usage) -> None:
        self._gpu, self._usage, self._log = gpu, usage, log_of(library)
        self.stream = gpu.stream()
        self._shape: Shape = ()
        self._kernels = self._config = None
        with self._log.listening():
            self._runtime = library.Runtime(self._log.receiver)
            self._engine = self._log.check(self._runtime.deserialize_cuda_engine(plan), "load the engine")
        options = [self._configure_rtx(library)] if library.__name__ == RTX else []
        with self._log.listening():
            self._context = self._log.check(self._engine.create_execution_context(*options), "allocate its memory")

    def _configure_rtx(self, library: ModuleType) -> Any:
        """It compiles kernels in each process, and for each shape, and runs slow ones until they are ready."""
        config = self._config = self._engine.create_runtime_config()
        kernels = self._kernels = config.create_runtime_cache()
        if kept := self._usage.kernels.read():
            kernels.deserialize(kept)  # It ignores those of another driver.
        config.set_runtime_cache(kernels)
        if self._usage.is_long_job:
            strategies = library.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        return config

    def enqueue(self, output: Floats, shape: Shape, source: int) -> tuple[Shape, int]:
        check, context, usage = self._log.check, self._context, self._usage
        with self._log.listening():
            if shape != self._shape:
                # A new shape may rewrite state that the running slab still reads.
                self._gpu.call("cuStreamSynchronize", self.stream)
                check(context.set_input_shape(usage.input, as_batch(shape)), f"take a slab of {shape}")
                self._shape = shape
            output_shape = tuple(context.get_tensor_shape(usage.output))
            target = output.address(output_shape)
            check(context.set_tensor_address(usage.input, source), "bind the slab")
            check(context.set_tensor_address(usage.output, target), "bind the output")
            check(context.execute_async_v3(int(self.stream)), "run the engine")
        return output_shape, target

    def keep_kernels(self) -> None:
        if self._kernels is not None and (compiled := self._kernels.serialize()) is not None:
            self._usage.kernels.write(bytes(compiled))

    def close(self) -> None:
        with self._gpu.current():
            self._gpu.call("cuStreamSynchronize", self.stream)
            del self._context, self._config, self._kernels, self._engine, self._runtime
