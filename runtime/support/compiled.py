"""Numba kernels. They release the GIL and use no thread pool, so any thread may call them.

Their callers make most of their arrays: each NumPy function in a kernel lengthens the first run's compilation.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba import extending
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])
# Kernels call one without its first argument, which a type checker cannot know.
intrinsic: Any = extending.intrinsic


class _ForgivingCache(FunctionCache):
    """Numba's own raises on a cut-off file or a full disk, on every run. A cache that fails should only cost time."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # Unpickling damaged bytes can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(Exception):
            super().save_overload(*arguments)


def kernel(function: Function) -> Function:
    """Compile on first use, and cache on disk where any folder is writable."""
    compiled: Any = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError, OSError):
        compiled._cache = _ForgivingCache(function)  # What `enable_caching` does; it takes no class.
    return cast(Function, compiled)
