"""ONNX Runtime: FP32 on the CPU and on Pascal cards, FP16 on cards with tensor cores."""

import os
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from runtime.backends.base import AbsentError, Backend, BlockingLane, largest_cpu_plane, largest_plane
from runtime.backends.cuda import Gpu, PinnedLane
from runtime.backends.network import Network, Shape, as_batch
from runtime.errors import BackendError
from runtime.model.file import Precision
from runtime.support.cpu import thread_limit
from runtime.support.optional import require

CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4


def import_onnxruntime(extra: str = "cpu") -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, on import.
    return require("onnxruntime", extra)


def open_backend(network: Network, gpu: int | None, threads: int | None, full_precision: bool) -> Backend:
    if gpu is not None:
        return _open_on_gpu(network, gpu, threads, full_precision)
    session = _Session(import_onnxruntime(), network, "fp32", threads, gpu=None, options={})
    return Backend("onnxruntime", "cpu", "fp32", [BlockingLane(session.run)], largest_cpu_plane(network))


def _open_on_gpu(network: Network, index: int, threads: int | None, full_precision: bool) -> Backend:
    library = import_onnxruntime("cuda")
    if CUDA not in library.get_available_providers():
        raise AbsentError("this is the CPU build of onnxruntime; replace it with slabseg's [cuda] or [pascal] extra")
    library.preload_dlls()
    with ExitStack() as resources:
        gpu = resources.enter_context(Gpu(index))
        precision: Precision = "fp16" if gpu.has_tensor_cores and not full_precision else "fp32"
        max_plane = largest_plane(network, gpu.free_bytes(), 2 if precision == "fp16" else 4)
        with gpu.current():
            stream = gpu.stream()
            options = {
                "device_id": index,
                "user_compute_stream": str(int(stream)),
                "arena_extend_strategy": "kSameAsRequested",  # Only such an arena can shrink to nothing.
                "cudnn_conv_algo_search": "HEURISTIC",  # The default times every kernel for each patient's plane.
                "use_tf32": 0,
            }
            session = _Session(library, network, precision, threads, gpu=index, options=options)
            resources.callback(session.close)
            lanes = [PinnedLane(gpu, stream, partial(session.enqueue, lane)) for lane in range(2)]
        backend = Backend("onnxruntime", f"cuda:{index}", precision, lanes, max_plane, resources.pop_all())
    return backend.verified(network)


class _Session:
    def __init__(
        self,
        library: ModuleType,
        network: Network,
        precision: Precision,
        threads: int | None,
        *,
        gpu: int | None,
        options: dict[str, Any],
    ) -> None:
        settings = library.SessionOptions()
        settings.intra_op_num_threads = threads or thread_limit() or 0
        settings.log_severity_level = _FATAL_ONLY
        settings.enable_mem_pattern = False  # It would keep a plan, and take a new block, for each shape.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        graph, provider = network.graph(precision).SerializeToString(), "CPUExecutionProvider" if gpu is None else CUDA
        self._session = library.InferenceSession(graph, settings, [(provider, options)], enable_fallback=False)
        # It moves to the CPU without raising when the GPU's libraries fail to load.
        if self._session.get_providers()[0] != provider:
            raise BackendError(f"onnxruntime could not start its {provider}; check the CUDA and cuDNN versions")
        self._library, self._gpu = library, gpu
        self._input, self._output = self._session.get_inputs()[0].name, self._session.get_outputs()[0].name
        self._bindings: dict[int, Any] = {}
        self._plane: Shape = ()

    def run(self, slab: np.ndarray) -> np.ndarray:
        return self._session.run(None, {self._input: slab}, self._run_options(slab.shape))[0]

    def enqueue(self, lane: int, shape: Shape, source: int) -> tuple[Shape, int]:
        """The lane's binding holds its output on the GPU until its next slab."""
        binding = self._bindings[lane] = self._session.io_binding()
        binding.bind_input(self._input, "cuda", self._gpu, np.float32, as_batch(shape), source)
        binding.bind_output(self._output, "cuda", self._gpu)
        self._session.run_with_iobinding(binding, self._run_options(shape))
        (output,) = binding.get_outputs()
        return tuple(output.shape()), output.data_ptr()

    def close(self) -> None:
        self._bindings.clear()
        del self._session

    def _run_options(self, shape: Shape) -> Any:
        options = self._library.RunOptions()
        if shape[-2:] == self._plane:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        else:  # The arena's blocks fit the last patient's plane, and would stay beside the new ones.
            arena = "cpu:0" if self._gpu is None else f"gpu:{self._gpu}"
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
            self._plane = shape[-2:]
        return options
