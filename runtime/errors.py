"""Every refusal is one of these."""


class SegmentationError(Exception):
    """A refusal whose message names the cause, in one line."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(line.strip() for line in message.splitlines()))


class ScanError(SegmentationError):
    """The scan cannot be read, or does not suit the model."""


class ModelError(SegmentationError):
    """The model is missing, damaged or invalid."""


class BackendError(SegmentationError):
    """A backend cannot run here, or returned values that cannot be trusted."""


class OutputError(SegmentationError):
    """An output cannot be written."""


class CancelledError(SegmentationError):
    """The caller cancelled the job."""
