"""Choosing a backend. To add one, write a module here with an `open_backend`, and give it a row in `CANDIDATES`."""

import ctypes
import importlib
import logging
import os
import re
from contextlib import suppress
from typing import NamedTuple

from runtime.backends.base import AbsentError, Backend, BuildError, blamed_on
from runtime.backends.cache import CacheEntry
from runtime.backends.network import Network
from runtime.backends.shortlist import shortlisted
from runtime.caveats import Caveat
from runtime.errors import BackendError
from runtime.model.imported import ImportedNetwork
from runtime.support.threads import check_threads

logger = logging.getLogger(__name__)
REMEMBERED_SECONDS = 24 * 3600


class Candidate(NamedTuple):
    """It is present where one of the `packages` is installed. `remedy` says how to get it, or to mend it.

    Unless it `runs_ours` it is for some imported networks alone, and `auto` takes it only where it is the quickest.
    """

    name: str
    device: str
    packages: tuple[str, ...]
    remedy: str
    runs_ours: bool = True

    def __str__(self) -> str:
        return f"{self.name} on {self.device}"

    def versions(self) -> dict[str, str]:
        from importlib import metadata

        found = {}
        for package in self.packages:
            with suppress(metadata.PackageNotFoundError):
                found[package] = metadata.version(package)
        return found


_CUDA_13 = "NVIDIA's driver 580 or later, and then slabseg's"
# Fastest first.
CANDIDATES = (
    Candidate("tensorrt", "cuda", ("tensorrt", "tensorrt_rtx"), f"install {_CUDA_13} [tensorrt] or [rtx] extra"),
    Candidate("torch", "cuda", ("torch",), "install a build of PyTorch for a CUDA version that the driver supports"),
    Candidate(
        "onnxruntime",
        "cuda",
        ("onnxruntime", "onnxruntime-gpu"),
        f"uninstall every onnxruntime; install {_CUDA_13} [cuda] extra (on a GTX 10 card, its [pascal] extra)",
    ),
    Candidate("numba", "cpu", ("numba",), "run: pip install --force-reinstall numba", runs_ours=False),
    Candidate("openvino", "cpu", ("openvino",), "run: pip install --force-reinstall --no-deps 'openvino<2027'"),
    Candidate("onnxruntime", "cpu", ("onnxruntime",), "uninstall every onnxruntime; install slabseg's [cpu] extra"),
    Candidate("torch", "cpu", ("torch",), "uninstall any torch; install slabseg's [export] extra"),
)
FOR_OUR_MODELS = tuple(candidate for candidate in CANDIDATES if candidate.runs_ours)
NAMES = tuple(dict.fromkeys(candidate.name for candidate in CANDIDATES))


def open_backend(
    network: Network,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    *,
    precision: str = "auto",
) -> Backend:
    """The first candidate that fits the request and works. What the caller names is never swapped for another.

    It carries a warning for each better one that is present but broken. Where none is present, this raises
    `AbsentError`.
    """
    if backend not in ("auto", *NAMES):
        raise BackendError(f"unknown backend {backend!r}; choose from auto, {', '.join(NAMES)}")
    if not (parsed := re.fullmatch(r"(auto|cpu)|cuda(?::([0-9]{1,3}))?", str(device))):
        raise BackendError(f"unknown device {device!r}; choose from auto, cpu, cuda, cuda:N")
    if precision not in ("auto", "fp32"):
        raise BackendError(f"unknown precision {precision!r}; choose from auto, fp32")
    check_threads(threads, BackendError)
    kind, index = parsed[1] or "cuda", int(parsed[2] or 0)
    candidates = [c for c in CANDIDATES if backend in ("auto", c.name) and kind in ("auto", c.device)]
    if not candidates:
        raise BackendError(f"the {backend} backend does not run on {device}")
    if backend == "auto" and not isinstance(network, ImportedNetwork):
        candidates = [candidate for candidate in candidates if candidate.runs_ours]
    reasons, warnings = [], list[Caveat]()
    for candidate in candidates:
        try:
            if candidate.device == "cuda":
                opened = _open_on_gpu(network, candidate, index, threads, precision, retry=backend != "auto")
            else:
                options = {} if candidate.runs_ours else {"only_if_quickest": backend == "auto"}
                opened = _open(network, candidate, None, threads, precision, **options)
        except BackendError as error:
            logger.info("%s is not usable", candidate)
            reasons.append(f"{candidate}: {error}")
            if not isinstance(error, AbsentError):
                warnings.append(_passed_over(candidate, error))
        else:
            opened.warnings += warnings
            return opened
    raise (BackendError if warnings else AbsentError)("; ".join(reasons))


def _open(
    network: Network, candidate: Candidate, gpu: int | None, threads: int | None, precision: str, **options: bool
) -> Backend:
    try:
        with blamed_on(candidate.name):
            module = importlib.import_module(f"{__name__}.{candidate.name}")
            backend: Backend = module.open_backend(network, gpu, threads, precision == "fp32", **options)
    except BackendError as error:
        if isinstance(cause := error.__cause__, ModuleNotFoundError) and cause.name in candidate.packages:
            raise AbsentError(f"{candidate.name} cannot be imported; {candidate.remedy}") from cause
        raise
    return backend


def _open_on_gpu(
    network: Network, candidate: Candidate, gpu: int, threads: int | None, precision: str, *, retry: bool
) -> Backend:
    """A build takes minutes to fail, so that is remembered for a day, or until a caller asks for it by name."""
    if not has_nvidia_driver():
        raise AbsentError("no NVIDIA driver is installed")
    if precision != "fp32" and candidate.name != "torch":  # That one copies back nothing but labels.
        network = shortlisted(network)
    failure = CacheEntry("failure", candidate.name, candidate.versions(), gpu, network.sha256, precision)
    if retry:
        failure.discard()
    elif reason := failure.read(max_age=REMEMBERED_SECONDS):
        raise BuildError(reason.decode())
    try:
        return _open(network, candidate, gpu, threads, precision)
    except BuildError as error:
        failure.write(str(error).encode(errors="replace"))
        raise


def _passed_over(candidate: Candidate, error: BackendError) -> Caveat:
    # Libraries quote paths, which a report must not hold. A path may have spaces, so nothing after one is kept.
    reason = re.sub(r"\S*[/\\].*", "...", str(error))
    message = f"{candidate} is installed but does not work, so a slower backend ran; see `slabseg check` ({reason})"
    return Caveat("backend_broken", message)


def has_nvidia_driver() -> bool:
    """Asked first, since importing a GPU library only to find no GPU takes seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True
