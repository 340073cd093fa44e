"""Every refusal is one of these. Programs may rely on each kind's `code`, and on the command's `exit_status` for it."""

from collections.abc import Sequence
from typing import Any

from runtime.caveats import Caveat


class SegmentationError(Exception):
    """A refusal whose message names the cause, in one line."""

    code, exit_status = "failed", 1

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(line.strip() for line in message.splitlines()))


class ScanError(SegmentationError):
    """The scan cannot be read, or does not suit the model."""

    code, exit_status = "scan", 3


class ModalityError(ScanError):
    """The scan is of another modality than the model is for."""

    code = "modality"


class ModelError(SegmentationError):
    """The model is missing, damaged or invalid."""

    code, exit_status = "model", 4


class BackendError(SegmentationError):
    """A backend cannot run here, or returned values that cannot be trusted."""

    code, exit_status = "backend", 5


class OutputError(SegmentationError):
    """An output cannot be written."""

    code, exit_status = "output", 6


class ImplausibleError(SegmentationError):
    """The mask is unlike those that its model gets right. `result` is the `Result`, marked with the `reasons`."""

    code, exit_status = "implausible", 7

    def __init__(self, reasons: Sequence[Caveat], result: Any) -> None:
        super().__init__(f"the mask is implausible: {'; '.join(reasons)}")
        self.reasons, self.result = tuple(reasons), result

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.reasons, self.result)


class CancelledError(SegmentationError):
    """The caller cancelled the job."""

    code, exit_status = "cancelled", 130
