"""The `threads` option, which readers and backends share."""

from runtime.errors import SegmentationError


def check_threads(threads: int | None, refusal: type[SegmentationError]) -> None:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise refusal(f"threads must be a whole number of 1 or more, not {threads!r}")
