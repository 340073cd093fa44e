"""ONNX Runtime: FP32 on the CPU and on Pascal cards, FP16 on cards with tensor cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import numpy as np

from runtime.backends.base import CPU_MEMORY_BYTES, Backend, BackgroundLane, BlockingLane, largest_plane
from runtime.backends.network import Network
from runtime.errors import BackendError
from runtime.model.file import Precision
from runtime.support.optional import require

CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4


def import_onnxruntime(extra: str = "cpu") -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, on import.
    return require("onnxruntime", extra)


def open_backend(network: Network, gpu: int | None, threads: int | None, full_precision: bool) -> Backend:
    if gpu is not None:
        return _open_on_gpu(network, gpu, threads, full_precision)
    session = _session(import_onnxruntime(), network, "fp32", threads, "CPUExecutionProvider", {})
    lane = BlockingLane(lambda slab: session.run(None, {session.get_inputs()[0].name: slab})[0])
    return Backend("onnxruntime", "cpu", "fp32", [lane], largest_plane(network, CPU_MEMORY_BYTES, 4))


def _open_on_gpu(network: Network, index: int, threads: int | None, full_precision: bool) -> Backend:
    from runtime.backends.cuda import Gpu

    library = import_onnxruntime("cuda")
    if CUDA not in library.get_available_providers():
        raise BackendError("this is the CPU build of onnxruntime; replace it with slabseg's [cuda] or [pascal] extra")
    with Gpu(index) as gpu:
        precision: Precision = "fp16" if gpu.has_tensor_cores and not full_precision else "fp32"
        max_plane = largest_plane(network, gpu.free_bytes(), 2 if precision == "fp16" else 4)
    library.preload_dlls()
    options = {"device_id": index, "arena_extend_strategy": "kSameAsRequested"}
    session = _session(library, network, precision, threads, CUDA, options)
    bound = _BoundNetwork(library, session, index)
    resources = ExitStack()
    worker = resources.enter_context(ThreadPoolExecutor(1, "slabseg"))
    lanes = [BackgroundLane(bound, worker) for _ in range(2)]
    return Backend("onnxruntime", f"cuda:{index}", precision, lanes, max_plane, resources).verified(network)


def _session(
    library: ModuleType,
    network: Network,
    precision: Precision,
    threads: int | None,
    provider: str,
    options: dict[str, Any],
) -> Any:
    settings = library.SessionOptions()
    settings.intra_op_num_threads = threads or 0
    settings.log_severity_level = _FATAL_ONLY
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    graph = network.graph(precision).SerializeToString()
    session = library.InferenceSession(graph, settings, [(provider, options)], enable_fallback=False)
    # It moves to the CPU without raising when the GPU's libraries fail to load.
    if session.get_providers()[0] != provider:
        raise BackendError(f"onnxruntime could not start its {provider}; check the CUDA and cuDNN versions")
    return session


class _BoundNetwork:
    """Runs through one IO binding, whose input stays on the GPU from slab to slab."""

    def __init__(self, library: ModuleType, session: Any, index: int) -> None:
        self._library, self._session, self._index = library, session, index
        self._binding = session.io_binding()
        self._input: Any = None

    def __call__(self, slab: np.ndarray) -> np.ndarray:
        if self._input is None or tuple(self._input.shape()) != slab.shape:
            self._input = self._library.OrtValue.ortvalue_from_shape_and_type(
                slab.shape, np.float32, "cuda", self._index
            )
            self._binding.bind_ortvalue_input(self._session.get_inputs()[0].name, self._input)
            self._binding.bind_output(self._session.get_outputs()[0].name, "cuda", self._index)
        self._input.update_inplace(slab)
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        return self._binding.copy_outputs_to_cpu()[0]
