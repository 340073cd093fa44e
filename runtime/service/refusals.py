"""Requests that the service turns down. Each protocol has its own way to say so."""

from runtime.errors import SegmentationError


class RefusalError(SegmentationError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def storage_failure() -> RefusalError:
    return RefusalError("disk_full", "the spool's disk is full or cannot be written")
