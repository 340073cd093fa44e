"""A Segmenter as a guest in someone else's process."""

import gc
import logging
import re
import shutil
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from runtime import BackendError, CancelledError, ScanError, SegmentationError, Segmenter
from runtime.sample import SAMPLE
from tests.models import SENSOR, model_bytes, tiny_model
from tests.phantoms import phantom
from tests.processes import ROOT, need, offline, run_script

CPU_BACKENDS = ("openvino", "onnxruntime", "torch")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_eight_threads_get_the_masks_of_serial_runs(backend):
    scans = [phantom((9 + n, 20 + 5 * n, 30)) for n in range(8)]
    with Segmenter(tiny_model(), backend=backend, device="cpu") as segmenter, ThreadPoolExecutor(8) as pool:
        serial = [segmenter.segment(scan).mask for scan in scans]
        assert all(0 < mask.mean() < 1 for mask in serial)
        for expected, result in zip(serial * 2, pool.map(segmenter.segment, scans * 2), strict=True):
            np.testing.assert_array_equal(result.mask, expected)
            assert result.backend == backend


def test_other_threads_run_while_the_network_does():
    """With forced switches off, the counter advances only where the GIL is given up."""
    segmenter, ticks, stop, seen = Segmenter("brain", device="cpu"), [], threading.Event(), []

    def count():
        while not stop.wait(0.001):
            ticks.append(None)

    interval, counter = sys.getswitchinterval(), threading.Thread(target=count)
    sys.setswitchinterval(1000)
    counter.start()
    try:
        segmenter.segment(SAMPLE, progress=lambda _: seen.append(len(ticks)))
    finally:
        stop.set()
        sys.setswitchinterval(interval)
    assert seen[-1] > seen[0]


def test_it_stays_usable_after_a_failure_a_cancel_or_a_raising_callback():
    segmenter, cancel = Segmenter(tiny_model()), threading.Event()
    expected = segmenter.segment(phantom()).mask
    with pytest.raises(ScanError):
        segmenter.segment("absent.nii")
    with pytest.raises(CancelledError):
        segmenter.segment(phantom(), progress=lambda _: cancel.set(), cancel=cancel)
    with pytest.raises(ZeroDivisionError):
        segmenter.segment(phantom(), progress=lambda _: 1 / 0)
    with pytest.raises(SegmentationError, match="callback"):
        segmenter.segment(phantom(), progress=lambda _: segmenter.close())
    np.testing.assert_array_equal(segmenter.segment(phantom()).mask, expected)


@pytest.mark.parametrize("slices", [(5, 5), (0, 24), (-30, 4), slice(0, 9, 2), "1:2", 3, (1.5, 4)])
def test_a_bad_range_is_refused(slices):
    with pytest.raises(ScanError, match="slices"):
        Segmenter(tiny_model()).segment(phantom(), slices=slices)


@pytest.mark.parametrize("slices", [(20, 23), slice(20, None), range(20, 23), slice(-3, None)])
def test_the_ways_to_name_a_range(slices):
    assert Segmenter(tiny_model()).segment(phantom(), slices=slices).slices == range(20, 23)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "tpu"},
        {"device": "gpu"},
        {"threads": 0},
        {"backend": "openvino", "device": "cuda"},
        {"device": "cuda:99"},
    ],
)
def test_what_is_named_runs_or_raises(options):
    with pytest.raises(BackendError):
        Segmenter(tiny_model(), **options)


@linux_only
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_close_releases_its_threads(backend):
    def use():
        with Segmenter(tiny_model(), backend=backend, device="cpu") as segmenter:
            segmenter.segment(phantom())
        return segmenter

    kept, threads = [use()], len(list(Path("/proc/self/task").iterdir()))
    kept += [use() for _ in range(6)]
    assert len(list(Path("/proc/self/task").iterdir())) <= threads + 2
    kept[0].close()
    with pytest.raises(SegmentationError, match="closed"):
        kept[0].segment(phantom())


@linux_only
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_one_thread_means_one_thread_works(backend):
    script = f"""
from pathlib import Path
def ticks():
    return {{t: int(t.read_text().rsplit(")")[-1].split()[11]) for t in Path("/proc/self/task").glob("*/stat")}}
segmenter = Segmenter("brain", backend={backend!r}, device="cpu", threads=1)
segmenter.segment(SAMPLE, slices=(40, 41))
before = ticks()
segmenter.segment(SAMPLE)
work = [after - before.get(thread, 0) for thread, after in ticks().items()]
print(max(work) / sum(work))
"""
    assert float(run_script(script).stdout) > 0.8


@linux_only
def test_memory_is_flat_over_500_scans():
    segmenter = Segmenter(tiny_model(SENSOR), device="cpu")

    def after(count):
        for n in range(count):
            segmenter.segment(phantom((3 + n % 4, 16 + 8 * (n % 5), 32)))
        gc.collect()
        return np.array(
            [tracemalloc.get_traced_memory()[0], 4096 * int(Path("/proc/self/statm").read_text().split()[1])]
        )

    after(40)
    tracemalloc.start()
    start = after(20)
    python_growth, resident_growth = after(500) - start
    tracemalloc.stop()
    assert python_growth < 200_000 and resident_growth < 10_000_000


def test_logs_hold_no_path(caplog, tmp_path, monkeypatch):
    folder = tmp_path / "Quill Ottoline"
    folder.mkdir()
    monkeypatch.setenv("SLABSEG_CACHE", str(folder))
    (folder / "m.slabseg").write_bytes(model_bytes())
    with caplog.at_level(logging.DEBUG, "runtime"):
        Segmenter(folder / "m.slabseg").segment(shutil.copy(SAMPLE, folder), slices=(0, 1)).save(folder / "mask.nii")
    assert "compiling" in caplog.text and "Quill" not in caplog.text


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_it_is_silent_attempts_no_connection_and_starts_no_process(backend, tmp_path):
    need(shutil.which("strace"), "strace")
    script = f"""
import logging, os, sys, time, warnings
def settings():
    return dict(os.environ), os.getcwd(), logging.root.level, logging.root.handlers[:], os.sched_getaffinity(0)
environment, *others = settings()
Segmenter("brain", backend={backend!r}).segment(SAMPLE, slices=(40, 41)).save("mask.nii.gz")
time.sleep(1)  # Telemetry is sent from the background.
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
assert settings() == (environment, *others)
assert not {{"torch", "SimpleITK", "openvino_telemetry", "skimage"}} & sys.modules.keys()
"""
    trace = (*offline(), "strace", "-f", "--seccomp-bpf", "-e", "trace=%network,%process", "-o", "calls")
    done = run_script(script, prefix=trace, cwd=tmp_path, HOME=tmp_path, CI=None, ORT_DISABLE_TELEMETRY=None)
    calls = (tmp_path / "calls").read_text()
    assert done.stdout + done.stderr == ""
    # Where urllib3 is installed, importing it binds a socket to ::1 and closes it, to learn whether IPv6 works.
    assert not re.findall(r".*(?:AF_INET,|SOCK_DGRAM|(?:connect|listen|send\w*)\().*", calls)
    assert calls.count("execve(") == 1
    assert all("CLONE_THREAD" in call for call in re.findall(r".*(?:clone3?|fork)\(.*", calls))


@linux_only
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_it_works_in_a_daemon_process_after_a_fork(backend, tmp_path):
    (tmp_path / "m.slabseg").write_bytes(model_bytes())
    script = f"""
import multiprocessing, os, sys
from tests.phantoms import phantom
def fresh():
    return Segmenter("m.slabseg", backend={backend!r}, device="cpu", threads=1 if {backend!r} == "torch" else None)
inherited = Segmenter("m.slabseg", backend={backend!r}, device="cpu")
expected = inherited.segment(phantom()).mask
with fresh() as closed:
    closed.segment(phantom())
def check():
    for segmenter in (inherited, fresh()):
        assert (segmenter.segment(phantom()).mask == expected).mean() > 0.999
        segmenter.close()
child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
child.start()
child.join(60)
assert (inherited.segment(phantom()).mask == expected).all()
print(child.exitcode)
"""
    assert run_script(script, cwd=tmp_path).stdout == "0\n"


def test_it_works_with_a_read_only_home_and_install_folder(tmp_path):
    shutil.copytree(ROOT / "runtime", tmp_path / "runtime", ignore=shutil.ignore_patterns("__pycache__"))
    read_only = 'mount --bind "$HOME" "$HOME" && mount -o remount,bind,ro "$HOME" && cd "$HOME" && exec "$@"'
    script = "print(round(Segmenter('brain').segment(SAMPLE, slices=(40, 41)).mask[40].mean(), 1))"
    prefix = (*offline(), "-m", "sh", "-c", read_only, "sh")
    unset = dict.fromkeys(("SLABSEG_CACHE", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"))
    done = run_script(script, prefix=prefix, HOME=tmp_path, PYTHONPATH=tmp_path, **unset)
    assert (done.stdout, done.stderr) == ("0.5\n", "") and not list(tmp_path.rglob("__pycache__"))


def test_several_processes_fill_the_caches_at_once(tmp_path):
    def segment(_):
        script = "print(Segmenter('brain').segment(SAMPLE, slices=(40, 41)).mask.sum())"
        return int(run_script(script, SLABSEG_CACHE=tmp_path / "graphs", NUMBA_CACHE_DIR=tmp_path / "kernels").stdout)

    with ThreadPoolExecutor(2) as pool:
        counts = {*pool.map(segment, range(2)), segment(2)}
    assert len(counts) == 1 and counts.pop() > 1000
    assert [path.suffix for path in (tmp_path / "graphs").iterdir()] == [".openvino"]
