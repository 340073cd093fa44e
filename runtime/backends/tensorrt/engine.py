"""Building TensorRT engines: one path for TensorRT 10, TensorRT 11 and TensorRT-RTX."""

import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from runtime.errors import BackendError
from runtime.model.file import INPUT, Model
from runtime.support.optional import require

logger = logging.getLogger(__name__)
# A body's usual width, for which the engine of a model that resamples is tuned.
USUAL_VIEW_MM = 384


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


def profile_shapes(model: Model, max_plane: int) -> list[tuple[int, ...]]:
    """The smallest, usual and largest input of the one profile that serves every scan."""
    spec, plan = model.spec, model.spec.slabs
    usual = spec.plane_size or (round(USUAL_VIEW_MM / spec.spacing[0]) if spec.spacing[0] else max_plane)
    usual = min(usual + -usual % plan.plane_multiple, max_plane)
    largest = max(usual, *model.reference()[0].shape[1:]) if spec.plane_size else max_plane
    shortest = 2 * plan.margin + 1 if plan.any_depth else plan.depth
    sizes = ((shortest, plan.plane_multiple), (plan.depth, usual), (plan.depth, largest))
    return [(1, 1, depth, side, side) for depth, side in sizes]


def build_engine(library: ModuleType, model: Model, max_plane: int, for_this_gpu: bool) -> bytes:
    """A strongly typed engine, which takes its FP16 from the graph. TensorRT-RTX needs no GPU unless `for_this_gpu`."""
    logger.info("Building the TensorRT engine for this model. Later runs skip this.")
    log = log_of(library)
    with log.listening():
        builder = log.check(library.Builder(log.receiver), "start")
        # TensorRT 10 needs the flag. Later versions are always strongly typed, and may drop it.
        flag = getattr(library.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(0 if flag is None else 1 << int(flag))
        parser = library.OnnxParser(network, log.receiver)
        log.check(parser.parse(model.graph("fp16").SerializeToString()), "read the graph")
        profile, config = builder.create_optimization_profile(), builder.create_builder_config()
        profile.set_shape(INPUT, *profile_shapes(model, max_plane))
        config.add_optimization_profile(profile)
        if for_this_gpu and library.__name__ == "tensorrt_rtx":
            config.num_compute_capabilities = 1
            log.check(config.set_compute_capability(library.ComputeCapability.CURRENT, 0), "target this GPU")
        return bytes(log.check(builder.build_serialized_network(network, config), "build the engine"))
