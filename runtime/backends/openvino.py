"""OpenVINO on the CPU, in INT8 where the model and the CPU have it, else in bf16 where the CPU has that."""

import logging
from types import ModuleType
from typing import Any

import numpy as np

from runtime.backends.base import Backend, Lane, largest_cpu_plane
from runtime.backends.cache import CacheEntry
from runtime.backends.instructions import align_caps, cap, has_exact_int8, largest_weight
from runtime.backends.network import Network, Shape, as_batch
from runtime.errors import BackendError
from runtime.model.file import Ranges
from runtime.model.imported import ImportedNetwork
from runtime.support.cpu import cpu_features, thread_limit
from runtime.support.optional import import_without

logger = logging.getLogger(__name__)
# Each shape of slab gets kernels of its own. By default 5,000 are kept, which grow to gigabytes.
KEPT_KERNELS = 100


def import_openvino() -> ModuleType:
    """Its model converter sends telemetry as it loads."""
    align_caps()
    try:
        return import_without("openvino", "openvino.tools.ovc")
    except ImportError as error:
        raise BackendError(f"openvino cannot be imported ({error})") from error


class _Request(Lane):
    def __init__(self, compiled: Any) -> None:
        self._compiled, self._request = compiled, compiled.create_infer_request()

    def input(self, shape: Shape) -> np.ndarray:
        tensor = self._request.get_input_tensor()
        tensor.shape = as_batch(shape)
        return tensor.data.reshape(shape)

    def start(self) -> None:
        self._request.start_async()

    def wait(self) -> np.ndarray:
        self._request.wait()
        output = self._request.get_output_tensor().data[0]
        return output.view(np.uint16) if output.itemsize == 2 else output

    def rest(self) -> None:
        self._compiled.release_memory()


def open_backend(network: Network, gpu: None, threads: int | None, full_precision: bool = False) -> Backend:
    openvino = import_openvino()
    core, threads = openvino.Core(), threads or thread_limit()
    bf16 = not full_precision and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    ranges = network.int8 if not full_precision and has_exact_int8() else {}
    config = {
        "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
        "INFERENCE_NUM_THREADS": threads or 0,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
        "CPU_RUNTIME_CACHE_CAPACITY": KEPT_KERNELS,
    }
    # Virtual machines give one name to processors with different instructions.
    processor = core.get_property("CPU", "FULL_DEVICE_NAME"), sorted(cpu_features()), cap()
    entry = CacheEntry("openvino", network.sha256, openvino.get_version(), processor, bf16, ranges)
    # With one thread, the next slab is not prepared while this one computes. A patch's output is too large to double.
    is_patch = isinstance(network, ImportedNetwork)
    count = 1 if threads == 1 or is_patch else 2
    try:
        lanes = _lanes(core.import_model(blob, "CPU", config), count) if (blob := entry.read()) else []
    except RuntimeError:
        lanes = []
    if not lanes:
        graph = core.read_model(_serialised(network, ranges))
        compiled = core.compile_model(_ending_in_bf16(graph) if is_patch and bf16 else graph, "CPU", config)
        lanes = _lanes(compiled, count)
        entry.write(compiled.export_model().getvalue())
    precision = "int8" if ranges else "bf16" if bf16 else "fp32"
    return Backend("openvino", "cpu", precision, lanes, largest_cpu_plane(network, 2 if bf16 else 4))


def _ending_in_bf16(graph: Any) -> Any:
    """Its last layer is in bf16 anyway, so this only halves the memory that blending reads."""
    openvino = import_openvino()
    editor = openvino.preprocess.PrePostProcessor(graph)
    editor.output().tensor().set_element_type(openvino.Type.bf16)
    return editor.build()


def _lanes(compiled: Any, count: int) -> list[Lane]:
    return [_Request(compiled) for _ in range(count)]


def _serialised(network: Network, ranges: Ranges) -> bytes:
    from runtime.backends.quantise import quantise

    logger.info("compiling the model for this CPU, once")
    graph = network.graph("fp32")
    return (quantise(graph, ranges, largest_weight()) if ranges else graph).SerializeToString()
