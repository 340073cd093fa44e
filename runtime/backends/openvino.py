"""OpenVINO on the CPU, in bf16 where the CPU has it."""

import logging
from types import ModuleType
from typing import Any

import numpy as np

from runtime.backends.base import CPU_MEMORY_BYTES, Backend, Lane, Shape, largest_plane
from runtime.cache import CacheEntry
from runtime.errors import BackendError
from runtime.model import Model
from runtime.optional import import_without

logger = logging.getLogger(__name__)


def import_openvino() -> ModuleType:
    """Its model converter sends telemetry as it loads."""
    try:
        return import_without("openvino", "openvino.tools.ovc")
    except ImportError as error:
        raise BackendError(f"openvino cannot be imported ({error})") from error


class _Request(Lane):
    def __init__(self, compiled: Any) -> None:
        self._request = compiled.create_infer_request()

    def input(self, shape: Shape) -> np.ndarray:
        tensor = self._request.get_input_tensor()
        tensor.shape = (1, 1, *shape)
        return tensor.data[0, 0]

    def start(self) -> None:
        self._request.start_async()

    def wait(self) -> np.ndarray:
        self._request.wait()
        return self._request.get_output_tensor().data[0]


def open_backend(model: Model, gpu: None, threads: int | None, allow_bf16: bool = True) -> Backend:
    openvino = import_openvino()
    core = openvino.Core()
    features = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    bf16 = allow_bf16 and "BF16" in features
    config = {
        "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
        "INFERENCE_NUM_THREADS": threads or 0,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    processor = core.get_property("CPU", "FULL_DEVICE_NAME")
    entry = CacheEntry("openvino", model.sha256, openvino.get_version(), processor, features, bf16)
    if blob := entry.read():
        compiled = core.import_model(blob, "CPU", config)
    else:
        logger.info("compiling the model for this CPU, once")
        compiled = core.compile_model(core.read_model(model.graph("fp32").SerializeToString()), "CPU", config)
        entry.write(compiled.export_model().getvalue())
    # With one thread, the next slab is not prepared while this one computes.
    lanes = [_Request(compiled) for _ in range(1 if threads == 1 else 2)]
    return Backend("openvino", "cpu", "bf16" if bf16 else "fp32", lanes, largest_plane(model, CPU_MEMORY_BYTES, 4))
