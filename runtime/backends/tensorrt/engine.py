"""Building TensorRT engines: one path for TensorRT 10, TensorRT 11 and TensorRT-RTX."""

import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from runtime.backends.network import Network, input_shapes
from runtime.errors import BackendError
from runtime.support.optional import require

logger = logging.getLogger(__name__)


def import_tensorrt() -> ModuleType:
    try:
        return require("tensorrt", "tensorrt")
    except BackendError:
        return require("tensorrt_rtx", "tensorrt] or [rtx")


class Log:
    """What TensorRT says. It reports failure by returning None or False, and some faults only here."""

    def __init__(self, library: ModuleType) -> None:
        self._lock = threading.RLock()
        self._errors: list[str] = []
        self.messages: list[str] = []
        log, severity = self, library.ILogger.Severity

        class Receiver(library.ILogger):  # type: ignore[name-defined]
            def log(self, level: Any, message: str) -> None:
                if level in (severity.INTERNAL_ERROR, severity.ERROR):
                    log._errors.append(message)
                elif level != severity.VERBOSE:
                    log.messages.append(message)

        self.receiver = Receiver()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Within this, `check` and `messages` cover the calling thread's own work."""
        with self._lock:
            self._errors, self.messages = [], []
            yield

    def check(self, outcome: Any, step: str) -> Any:
        if outcome is None or outcome is False or self._errors:
            raise BackendError(f"TensorRT could not {step}: {' '.join(self._errors[:2]) or 'it gave no reason'}")
        return outcome


@functools.cache
def log_of(library: ModuleType) -> Log:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    return Log(library)


def build_engine(library: ModuleType, network: Network, max_plane: int, for_this_gpu: bool) -> bytes:
    """A strongly typed engine, which takes its FP16 from the graph. TensorRT-RTX needs no GPU unless `for_this_gpu`."""
    logger.info("Building the TensorRT engine for this model. Later runs skip this.")
    log, graph = log_of(library), network.graph("fp16")
    with log.listening():
        builder = log.check(library.Builder(log.receiver), "start")
        # TensorRT 10 needs the flag. Later versions are always strongly typed, and may drop it.
        flag = getattr(library.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        definition = builder.create_network(0 if flag is None else 1 << int(flag))
        parser = library.OnnxParser(definition, log.receiver)
        log.check(parser.parse(graph.SerializeToString()), "read the graph")
        profile, config = builder.create_optimization_profile(), builder.create_builder_config()
        profile.set_shape(graph.graph.input[0].name, *input_shapes(network, graph, max_plane))
        config.add_optimization_profile(profile)
        if for_this_gpu and library.__name__ == "tensorrt_rtx":
            config.num_compute_capabilities = 1
            log.check(config.set_compute_capability(library.ComputeCapability.CURRENT, 0), "target this GPU")
        return bytes(log.check(builder.build_serialized_network(definition, config), "build the engine"))
