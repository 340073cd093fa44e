"""The trials behind `slabseg check`."""

import platform
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np

from runtime.backends import FOR_OUR_MODELS, Candidate, open_backend
from runtime.backends.base import AbsentError, blamed_on
from runtime.backends.instructions import cap
from runtime.errors import BackendError
from runtime.model.file import Model
from runtime.readers import read_scan
from runtime.sample import SAMPLE
from runtime.scan import Scan
from runtime.segmenter import Segmenter
from runtime.support import software
from runtime.support.cpu import cpu_features, usable_cores, usable_memory

MODEL, MIN_DICE = "brain", 0.99
_INSTRUCTIONS = ("avx2", "avxvnni", "avx512f", "avx512vnni", "avx512bf16", "amx-bf16")
_PACKAGES = ("numpy", "numba", "onnx", "cuda-bindings", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def describe_machine() -> dict[str, Any]:
    from llvmlite.binding import get_host_cpu_name

    versions = {software.NAME: software.VERSION, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    for candidate in FOR_OUR_MODELS:
        versions |= candidate.versions()
    return {
        "system": platform.platform(),
        "cpu": get_host_cpu_name(),
        "instructions": [name for name in _INSTRUCTIONS if name in cpu_features()],
        "instruction_cap": cap() or None,
        "cores": usable_cores(),
        "memory_gb": round(usable_memory() / 1e9, 1),
        "gpus": _gpus(),
        "versions": versions,
    }


def _gpus() -> list[dict[str, str]]:
    """From the driver's own tool, which answers whatever state Python's packages are in."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, encoding="ascii", errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return []
    lines = listing.stdout.splitlines() if listing.returncode == 0 else []
    return [dict(zip(("name", "memory", "driver"), line.rsplit(", ", 2), strict=False)) for line in lines]


def try_backends() -> Iterator[dict[str, Any]]:
    """A row for each backend, whose `status` is ok, absent, broken or wrong."""
    model, scan = Model.load(MODEL), read_scan(SAMPLE)
    expected = _reference_mask(model, scan)
    for candidate in FOR_OUR_MODELS:
        try:
            with blamed_on(candidate.name):
                findings = _try(candidate, model, scan, expected)
        except BackendError as error:
            status = "absent" if isinstance(error, AbsentError) else "broken"
            findings = {"status": status, "reason": str(error).removeprefix(f"{candidate}: ")}
        remedy = {"remedy": candidate.remedy} if findings["status"] in ("broken", "wrong") else {}
        yield {"backend": candidate.name, "device": candidate.device} | findings | remedy


def _reference_mask(model: Model, scan: Scan) -> np.ndarray | None:
    """In FP32, from the first backend on the CPU that reproduces the output stored in the model file."""
    for name in (candidate.name for candidate in FOR_OUR_MODELS if candidate.device == "cpu"):
        with suppress(BackendError), blamed_on(name):
            open_backend(model, name, "cpu", precision="fp32").verified(model).close()
            with Segmenter(model, backend=name, device="cpu", precision="fp32") as segmenter:
                return segmenter.segment(scan, accept_implausible=True).mask
    return None


def _try(candidate: Candidate, model: Model, scan: Scan, expected: np.ndarray | None) -> dict[str, Any]:
    start = time.perf_counter()
    with Segmenter(model, backend=candidate.name, device=candidate.device) as segmenter:
        first = segmenter.segment(scan, accept_implausible=True)
        first_seconds = time.perf_counter() - start
        warm = segmenter.segment(scan, accept_implausible=True)
    if expected is None:
        raise BackendError("its mask cannot be judged, as no backend on the CPU gives the model's stored output")
    dice = min(_dice(result.mask, expected) for result in (first, warm))
    findings = {
        "status": "ok",
        "precision": warm.precision,
        "dice": round(dice, 4),
        "first_scan_seconds": round(first_seconds, 3),
        "warm_seconds": round(warm.timings["total"], 3),
    }
    if dice < MIN_DICE:
        findings |= {"status": "wrong", "reason": f"its mask has a Dice of {dice:.3f} against FP32, under {MIN_DICE}"}
    return findings


def _dice(a: np.ndarray, b: np.ndarray) -> float:
    return 2 * int((a & b).sum()) / max(1, int(a.sum() + b.sum()))
