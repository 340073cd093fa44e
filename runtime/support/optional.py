"""Importing libraries that may be absent, or that bring along more than we want."""

import importlib
import sys
import threading
from types import ModuleType
from typing import Any

from runtime.errors import BackendError

_import_lock = threading.Lock()


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise BackendError(f"{module} cannot be imported ({error}); install slabseg's [{extra}] extra") from error


def import_without(module: str, unwanted: str) -> ModuleType:
    """Import `module` as if `unwanted`, which it can do without, were not installed. Others can still import that."""
    modules: dict[str, Any] = sys.modules
    with _import_lock:
        hidden = unwanted not in modules
        modules.setdefault(unwanted, None)
        try:
            return importlib.import_module(module)
        finally:
            if hidden:
                del modules[unwanted]
