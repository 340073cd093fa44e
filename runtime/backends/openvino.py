"""OpenVINO on the CPU, in INT8 where the model and the CPU have it, else in bf16 where the CPU has that."""

import logging
import os
from types import ModuleType
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

from runtime.backends.base import CPU_MEMORY_BYTES, Backend, Lane, largest_plane
from runtime.backends.cache import CacheEntry
from runtime.backends.network import Network, Shape, as_batch
from runtime.errors import BackendError
from runtime.support.optional import import_without

logger = logging.getLogger(__name__)


def import_openvino() -> ModuleType:
    """Its model converter sends telemetry as it loads."""
    try:
        return import_without("openvino", "openvino.tools.ovc")
    except ImportError as error:
        raise BackendError(f"openvino cannot be imported ({error})") from error


def has_exact_int8() -> bool:
    """Without VNNI, the sum of two 8-bit products can saturate in 16 bits. oneDNN can be told not to use it."""
    features = get_host_cpu_features()
    is_limited = "ONEDNN_MAX_CPU_ISA" in os.environ or "DNNL_MAX_CPU_ISA" in os.environ
    return bool(features.get("avx512vnni") or features.get("avxvnni")) and not is_limited


class _Request(Lane):
    def __init__(self, compiled: Any) -> None:
        self._request = compiled.create_infer_request()

    def input(self, shape: Shape) -> np.ndarray:
        tensor = self._request.get_input_tensor()
        tensor.shape = as_batch(shape)
        return tensor.data.reshape(shape)

    def start(self) -> None:
        self._request.start_async()

    def wait(self) -> np.ndarray:
        self._request.wait()
        return self._request.get_output_tensor().data[0]


def open_backend(network: Network, gpu: None, threads: int | None, full_precision: bool = False) -> Backend:
    openvino = import_openvino()
    core = openvino.Core()
    features = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    bf16 = not full_precision and "BF16" in features
    ranges = network.int8 if network.int8 and not full_precision and has_exact_int8() else {}
    config = {
        "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
        "INFERENCE_NUM_THREADS": threads or 0,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    processor = core.get_property("CPU", "FULL_DEVICE_NAME")
    entry = CacheEntry("openvino", network.sha256, openvino.get_version(), processor, features, bf16, ranges)
    if blob := entry.read():
        compiled = core.import_model(blob, "CPU", config)
    else:
        logger.info("compiling the model for this CPU, once")
        from runtime.backends.quantise import quantise

        graph = quantise(network.graph("fp32"), ranges) if ranges else network.graph("fp32")
        compiled = core.compile_model(core.read_model(graph.SerializeToString()), "CPU", config)
        entry.write(compiled.export_model().getvalue())
    # With one thread, the next slab is not prepared while this one computes.
    lanes = [_Request(compiled) for _ in range(1 if threads == 1 else 2)]
    precision = "int8" if ranges else "bf16" if bf16 else "fp32"
    return Backend("openvino", "cpu", precision, lanes, largest_plane(network, CPU_MEMORY_BYTES, 4))
