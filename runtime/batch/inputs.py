"""Whether a scan's files are as they were."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from runtime.batch.windows import change_time, usual_form


def fingerprint(inputs: Iterable[Path]) -> str:
    """The change time gives away a file that was replaced by one of the same size and date."""
    states = [(usual_form(path), _state(path)) for path in inputs]
    return hashlib.sha256(json.dumps(states).encode()).hexdigest()


def _state(path: Path) -> list[int] | None:
    try:
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, change_time(path, status)]
    except OSError:
        return None
