"""Libraries that come with an extra."""

import importlib
from types import ModuleType

from runtime.errors import BackendError


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise BackendError(f"{module} cannot be imported ({error}); install slabseg's [{extra}] extra") from error
