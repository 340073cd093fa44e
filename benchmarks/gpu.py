"""All that we want to know of a GPU: the tests, the headline job beside PyTorch, and the shipped models.

It needs only PyTorch, NumPy, SciPy, Numba, onnx and pytest, and no network.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import baselines, paper, scans
from runtime import Scan, Segmenter
from runtime.backends import CANDIDATES, open_backend
from runtime.backends.base import AbsentError
from runtime.model.file import Model
from tests.head import head_without_readers

ROOT = Path(__file__).parents[1]
ROUNDS = 3
# Each patient's slices, and width as a share of the source's. Each has a plane that the backend has not seen.
PATIENTS = ((1, 1), (0.5, 0.85), (2, 1.15))
REHEARSED_SHAPE, REHEARSED_WIDTH, REHEARSED_PATIENTS = (48, 48, 48), 2, ((0.1, 0.3),)


class Session:
    """Appends each figure to a file as soon as it is known, and carries on after a step that fails."""

    def __init__(self, figures, device):
        self.figures, self.device, self.failures = figures, device, []
        self.is_rehearsal = device == "cpu"

    def record(self, **row):
        print(line := json.dumps(row | {"rehearsal": True} if self.is_rehearsal else row), flush=True)
        with self.figures.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def step(self, name, function, *arguments):
        """On a thread of its own, since cuDNN's choice of kernels is kept for each thread."""
        try:
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(function, self, *arguments).result()
        except Exception as error:
            traceback.print_exc()
            self.failures.append(name)
            self.record(step=name, failed=str(error))


def timed(function, rounds=1):
    """The last result, and the median seconds."""
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return result, round(statistics.median(seconds), 4)


def run_tests(session):
    selection = "torch-cpu and tiled" if session.is_rehearsal else "cuda"
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py", "-k", selection]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, check=True)
    session.record(step="tests", passed=True)


def is_present(session, backend):
    try:
        open_backend(Model.load("liver"), backend, session.device).close()
    except AbsentError as error:
        session.record(step="open", backend=backend, absent=str(error))
        return False
    return True


def make_headline(session, ct):
    small = {"shape": REHEARSED_SHAPE, "width": REHEARSED_WIDTH} if session.is_rehearsal else {}
    return paper.make_job("spine", ct, device=session.device, **small)


def time_headline(session, job, backend):
    tuned = torch.backends.cudnn.benchmark
    record = partial(session.record, step="headline", job=job.title, backend=backend, cudnn_benchmark=tuned)
    torch.cuda.empty_cache()
    free = 0 if session.is_rehearsal else torch.cuda.mem_get_info()[0]
    with Segmenter(job.model, backend=backend, device=session.device) as segmenter:
        _, first = timed(lambda: segmenter.segment(job.scan))
        result, seconds = timed(lambda: segmenter.segment(job.scan), ROUNDS)
        record(seconds=seconds, first_seconds=first, precision=result.precision, stages=result.timings)
        record(seconds_without_clean_up=timed(lambda: segmenter.segment(job.scan, clean_up=False), ROUNDS)[1])
        if not session.is_rehearsal:
            record(gpu_gb=round((free - torch.cuda.mem_get_info()[0]) / 1e9, 2))
        record(busy=round(busy_seconds(lambda: segmenter.segment(job.scan), session.device) / seconds, 3))
    assert result.device.startswith(session.device)
    assert (result.backend, result.precision) == (backend, paper.expected_precision(backend, session.device))
    record(foreground=round(paper.foreground(result), 4))


def busy_seconds(function, device):
    """The time spent in kernels."""
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.upper())]) as profile:
        function()
    kernels = [event for event in profile.key_averages() if "Memcpy" not in event.key]
    return sum(e.self_cpu_time_total if device == "cpu" else e.self_device_time_total for e in kernels) / 1e6


def time_pytorch(session, job, compiled):
    spec, network = job.model.spec, baselines.at_its_best(job.network, session.device, compiled=compiled)
    segment = partial(baselines.slab_by_slab, network, job.scan.voxels, spec, session.device)
    _, first = timed(segment)
    mask, seconds = timed(segment, ROUNDS)
    cleaned, cleaning = timed(lambda: baselines.remove_small_with_scipy(mask, spec.clean_up.min_voxels))
    assert 0 < cleaned.mean() < 0.1
    times = {"seconds": round(seconds + cleaning, 4), "seconds_without_clean_up": seconds, "first_seconds": first}
    session.record(step="pytorch", job=job.title, compiled=compiled, foreground=round(cleaned.mean(), 4), **times)


def time_shipped(session, name, source, backend):
    segmenter, opening = timed(lambda: Segmenter(name, backend=backend, device=session.device))
    record = partial(session.record, step="shipped", model=name, backend=backend)
    with segmenter:
        record(open_seconds=opening)
        for length, width in REHEARSED_PATIENTS if session.is_rehearsal else PATIENTS:
            scan = scans.resized(source, (round(len(source.voxels) * length), *source.voxels.shape[1:]))
            scan = replace(scan, affine=scan.affine * (width, width, width, 1))
            result, unseen = timed(partial(segmenter.segment, scan, accept_implausible=True))
            _, again = timed(partial(segmenter.segment, scan, accept_implausible=True))
            assert (result.backend, result.precision) == (backend, paper.expected_precision(backend, session.device))
            record(shape=scan.voxels.shape, unseen_seconds=unseen, seen_seconds=again, voxels=result.organs[0].voxels)


def load_ct(path):
    if path:
        with np.load(path) as arrays:
            return Scan(arrays["voxels"], arrays["affine"]), "packed"
    with suppress(ImportError):  # The cache's and the readers' libraries may be missing.
        if ct := scans.public_ct(download=False):
            return ct, scans.CT_WHEEL
    return scans.synthetic_ct(), "SYNTHETIC"


def measure(session, ct):
    session.step("tests", run_tests)
    names = ["torch"] if session.is_rehearsal else [c.name for c in CANDIDATES if c.device == "cuda"]
    backends = [name for name in names if session.step(f"open {name}", is_present, name)]
    if not backends:
        session.failures.append("no GPU backend ran")
        return
    if job := session.step("calibration", make_headline, ct):
        for backend in backends:
            session.step(f"headline on {backend}", time_headline, job, backend)
        torch.backends.cudnn.benchmark = True
        if "torch" in backends:
            session.step("headline on torch, tuned", time_headline, job, "torch")
        session.step("pytorch", time_pytorch, job, False)
        torch.backends.cudnn.benchmark = False
    for backend in backends:
        for name, source in {"brain": head_without_readers(), "liver": ct, "spine": ct}.items():
            session.step(f"{name} on {backend}", time_shipped, name, source, backend)
    if job and not session.is_rehearsal:  # Last, as compiling may take minutes.
        torch.backends.cudnn.benchmark = True
        session.step("pytorch, compiled", time_pytorch, job, True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--figures", type=Path, default=Path("gpu-figures.jsonl"), help="the file to append to")
    parser.add_argument("--ct", type=Path, help="a file of --pack-ct (default: the cached CT, or a synthetic one)")
    parser.add_argument("--pack-ct", type=Path, metavar="CT.npz", help="only fetch the public CT, to take it along")
    parser.add_argument("--rehearse", action="store_true", help="run it all on PyTorch's CPU backend, at a tiny size")
    arguments = parser.parse_args()
    if arguments.pack_ct:
        ct = scans.public_ct(download=True) or sys.exit("the public CT could not be downloaded")
        return np.savez_compressed(arguments.pack_ct, voxels=ct.voxels, affine=ct.affine)
    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit(f"FAILED: no GPU backend ran, as PyTorch {torch.__version__} sees no GPU")
    session = Session(arguments.figures, "cpu" if arguments.rehearse else "cuda")
    ct, origin = load_ct(arguments.ct)
    gpu = None if arguments.rehearse else torch.cuda.get_device_name()
    session.record(step="machine", gpu=gpu, torch=torch.__version__, cudnn=torch.backends.cudnn.version(), ct=origin)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.setdefault("SLABSEG_CACHE", cache)
        measure(session, ct)
    sys.exit(f"FAILED: {'; '.join(session.failures)}" if session.failures else 0)


if __name__ == "__main__":
    main()
