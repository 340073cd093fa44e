"""Unless an administrator lifts the limit, Windows refuses a path of 260 characters, as DICOM exports often have."""

import os
import sys
from pathlib import Path

PREFIX, SHARE_PREFIX = "\\\\?\\", "\\\\?\\UNC\\"


def real_path(path: Path) -> Path:
    """With links followed. Wine cannot follow them in a long path, which then stands for itself."""
    try:
        return Path(os.path.realpath(path))
    except OSError:
        return path.absolute()


def unlimited(path: Path) -> Path:
    """The path in a form that the system takes at any length. Messages should show the plain one."""
    if sys.platform != "win32" or str(path).startswith((PREFIX, "\\\\.\\")):
        return path
    full = os.path.abspath(path)  # noqa: PTH100  # The prefix turns off Windows' own handling of "..".
    return Path(SHARE_PREFIX + full[2:] if full.startswith("\\\\") else PREFIX + full)
