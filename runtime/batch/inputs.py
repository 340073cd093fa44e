"""Whether a scan's files are as they were."""

import ctypes
import hashlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from runtime.support.long_paths import unlimited


def fingerprint(inputs: Iterable[Path]) -> str:
    """The change time gives away a file that was replaced by one of the same size and date."""
    states = [(str(path), _state(unlimited(path))) for path in inputs]
    return hashlib.sha256(json.dumps(states).encode()).hexdigest()


def _state(path: Path) -> list[int] | None:
    try:
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, _change_time(path, status)]
    except OSError:
        return None


def _change_time(path: Path, status: os.stat_result) -> int:
    """On Windows, `st_ctime` is when the file was made. NTFS keeps a change time too, which Python leaves out."""
    if sys.platform == "win32":
        import msvcrt

        file_basic_info, times = 0, (ctypes.c_int64 * 5)()  # Made, read, written and changed; then attributes.
        ask = ctypes.windll.kernel32.GetFileInformationByHandleEx
        with path.open("rb") as file:
            if ask(ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), file_basic_info, times, ctypes.sizeof(times)):
                return times[3]
    return status.st_ctime_ns
