"""Where Windows' files differ: the length of a path, and the time of a change."""

import ctypes
import os
import sys
from pathlib import Path

_ANY_LENGTH, _ANY_LENGTH_SHARE = "\\\\?\\", "\\\\?\\UNC\\"


def any_length(path: Path) -> Path:
    """The full path, in a form that Windows does not limit to 260 characters."""
    if sys.platform != "win32":
        return path.resolve()
    text = usual_form(path.resolve())
    return Path(_ANY_LENGTH_SHARE + text[2:] if text.startswith("\\\\") else _ANY_LENGTH + text)


def usual_form(text: str | Path) -> str:
    """Undoes `any_length`, in a path or in a message that holds one."""
    if sys.platform != "win32":
        return str(text)
    return str(text).replace(_ANY_LENGTH_SHARE, "\\\\").replace(_ANY_LENGTH, "")


def change_time(path: Path, status: os.stat_result) -> int:
    """On Windows, `st_ctime` is when the file was made. NTFS keeps a change time too, which Python leaves out."""
    if sys.platform == "win32":
        import msvcrt

        file_basic_info, times = 0, (ctypes.c_int64 * 5)()  # Made, read, written and changed; then attributes.
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            if ctypes.windll.kernel32.GetFileInformationByHandleEx(
                handle, file_basic_info, times, ctypes.sizeof(times)
            ):
                return times[3]
    return status.st_ctime_ns
