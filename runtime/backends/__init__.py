"""Choosing a backend. Each module here has an `open_backend`, and imports its library only when chosen."""

import ctypes
import importlib
import logging
import os
import re

from runtime.backends.base import Backend, blamed_on
from runtime.backends.network import Network
from runtime.errors import BackendError
from runtime.support.threads import check_threads

logger = logging.getLogger(__name__)

# Fastest first.
CANDIDATES = (
    ("tensorrt", "cuda"),
    ("torch", "cuda"),
    ("onnxruntime", "cuda"),
    ("openvino", "cpu"),
    ("onnxruntime", "cpu"),
    ("torch", "cpu"),
)
NAMES = tuple(dict.fromkeys(name for name, _ in CANDIDATES))


def open_backend(
    network: Network,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    *,
    precision: str = "auto",
) -> Backend:
    """The first candidate that fits the request and works. What the caller names is never swapped for another."""
    if backend not in ("auto", *NAMES):
        raise BackendError(f"unknown backend {backend!r}; choose from auto, {', '.join(NAMES)}")
    if not (parsed := re.fullmatch(r"(auto|cpu)|cuda(?::([0-9]{1,3}))?", str(device))):
        raise BackendError(f"unknown device {device!r}; choose from auto, cpu, cuda, cuda:N")
    if precision not in ("auto", "fp32"):
        raise BackendError(f"unknown precision {precision!r}; choose from auto, fp32")
    check_threads(threads, BackendError)
    kind, index = parsed[1] or "cuda", int(parsed[2] or 0)
    candidates = [(n, k) for n, k in CANDIDATES if backend in ("auto", n) and kind in ("auto", k)]
    if not candidates:
        raise BackendError(f"the {backend} backend does not run on {device}")
    reasons = []
    for name, on in candidates:
        try:
            return _open(network, name, index if on == "cuda" else None, threads, full_precision=precision == "fp32")
        except BackendError as error:
            logger.info("%s on %s is not usable", name, on)
            reasons.append(f"{name} on {on}: {error}")
    raise BackendError("; ".join(reasons))


def _open(network: Network, name: str, gpu: int | None, threads: int | None, *, full_precision: bool) -> Backend:
    if gpu is not None and not has_nvidia_driver():
        raise BackendError("no NVIDIA driver is installed")
    with blamed_on(name):
        backend: Backend = importlib.import_module(f"{__name__}.{name}").open_backend(
            network, gpu, threads, full_precision
        )
    return backend


def has_nvidia_driver() -> bool:
    """Asked first, since importing a GPU library only to find no GPU takes seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True
