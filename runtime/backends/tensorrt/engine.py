"""Building TensorRT engines: one path for TensorRT 10, TensorRT 11 and TensorRT-RTX."""

import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from runtime.backends.base import LIVE_TENSORS
from runtime.backends.network import Network, input_shapes
from runtime.errors import BackendError
from runtime.model.file import Precision
from runtime.support.optional import require

logger = logging.getLogger(__name__)
RTX = "tensorrt_rtx"
MIN_WORKSPACE_BYTES = 2**31


def import_tensorrt() -> ModuleType:
    """TensorRT-RTX is for machines without TensorRT, and does not hide one that is broken."""
    try:
        return require("tensorrt", "tensorrt")
    except BackendError as error:
        if not isinstance(error.__cause__, ModuleNotFoundError) or error.__cause__.name != "tensorrt":
            raise
    return require(RTX, "tensorrt] or [rtx")


class _Heard(threading.local):
    """What TensorRT said to one thread. One thread's build then neither delays nor fails another's slabs."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.internal_errors: list[str] = []
        self.errors: list[str] = []
        self.messages: list[str] = []


class Log:
    """What TensorRT says. It reports failure by returning None or False, and some faults only here."""

    def __init__(self, library: ModuleType) -> None:
        heard = self._heard = _Heard()
        severity = library.ILogger.Severity

        class Receiver(library.ILogger):  # type: ignore[name-defined]
            def log(self, level: Any, message: str) -> None:
                if level == severity.INTERNAL_ERROR:
                    heard.internal_errors.append(message)
                elif level == severity.ERROR:
                    heard.errors.append(message)
                elif level != severity.VERBOSE:
                    heard.messages.append(message)

        self.receiver = Receiver()

    @property
    def messages(self) -> list[str]:
        return self._heard.messages

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Within this, `check` and `messages` cover the calling thread's own work."""
        self._heard.clear()
        yield

    def check(self, outcome: Any, step: str, *, may_skip_tactics: bool = False) -> Any:
        """A build logs each way of computing a layer that it gave up on as an error, and may still succeed."""
        heard = self._heard
        if outcome is None or outcome is False or heard.internal_errors or (heard.errors and not may_skip_tactics):
            reason = " ".join(heard.internal_errors[:2] or heard.errors[-2:])
            raise BackendError(f"TensorRT could not {step}: {reason or 'it gave no reason'}")
        return outcome


@functools.cache
def log_of(library: ModuleType) -> Log:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    return Log(library)


def build_engine(
    library: ModuleType, network: Network, max_plane: int, for_this_gpu: bool, precision: Precision = "fp16"
) -> bytes:
    """A strongly typed engine, whose precision is the graph's. TensorRT-RTX needs no GPU unless `for_this_gpu`."""
    logger.info("Building the TensorRT engine for this model. Later runs skip this.")
    log, graph = log_of(library), network.graph(precision)
    smallest, usual, largest = input_shapes(network, graph, max_plane)
    with log.listening():
        builder = log.check(library.Builder(log.receiver), "start")
        # TensorRT 10 needs the flag. Later versions are always strongly typed, and may drop it.
        flag = getattr(library.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        definition = builder.create_network(0 if flag is None else 1 << int(flag))
        parser = library.OnnxParser(definition, log.receiver)
        log.check(parser.parse(graph.SerializeToString()), "read the graph")
        profile, config = builder.create_optimization_profile(), builder.create_builder_config()
        profile.set_shape(graph.graph.input[0].name, smallest, usual, largest)
        config.add_optimization_profile(profile)
        # By default an engine may take the whole card as scratch space.
        tensor_bytes = network.elements_per_pixel * largest[-2] * largest[-1] * (2 if precision == "fp16" else 4)
        workspace = max(MIN_WORKSPACE_BYTES, int(LIVE_TENSORS * tensor_bytes))
        if precision == "fp32":
            config.clear_flag(library.BuilderFlag.TF32)
        if for_this_gpu and library.__name__ == RTX:
            config.num_compute_capabilities = 1
            log.check(config.set_compute_capability(library.ComputeCapability.CURRENT, 0), "target this GPU")
        # A fused stretch of graph, such as an unrolled LSTM, keeps its tensors there too, and may need more.
        for limit in (workspace, 4 * workspace):
            config.set_memory_pool_limit(library.MemoryPoolType.WORKSPACE, limit)
            if (plan := builder.build_serialized_network(definition, config)) is not None:
                break
        return bytes(log.check(plan, "build the engine", may_skip_tactics=True))
