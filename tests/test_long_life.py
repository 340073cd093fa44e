"""A process that runs for months meets full disks, damaged caches, impatient callers and the end of its memory."""

import errno
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from runtime import CancelledError, SegmentationError, Segmenter
from tests.archives import save_threshold_model
from tests.phantoms import phantom
from tests.processes import run

KERNEL = """
import resource, signal, sys
from runtime.support.compiled import kernel

if "full" in sys.argv:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

@kernel
def double(x):
    return 2 * x

print(double(21), "loaded" if double.stats.cache_hits else "compiled")
"""


@pytest.fixture
def run_kernel(tmp_path):
    (script := tmp_path / "script.py").write_text(KERNEL)
    return lambda *words: run(sys.executable, "-B", script, *words, NUMBA_CACHE_DIR=tmp_path / "cache").stdout.strip()


@pytest.mark.parametrize("damaged", ["nbi", "nbc"])
def test_a_cut_off_kernel_is_compiled_anew_and_then_kept(run_kernel, tmp_path, damaged):
    assert run_kernel() == "42 compiled"
    (file,) = tmp_path.rglob(f"*.{damaged}")
    file.write_bytes(file.read_bytes()[:-40])
    assert [run_kernel(), run_kernel()] == ["42 compiled", "42 loaded"]


def test_a_full_disk_under_the_kernels_cache_only_costs_time(run_kernel):
    assert [run_kernel("full"), run_kernel()] == ["42 compiled"] * 2


@pytest.fixture
def segmenter(tmp_path):
    with Segmenter(save_threshold_model(tmp_path / "m.slabseg")) as segmenter:
        yield segmenter


def test_a_job_that_waits_for_its_turn_can_be_cancelled(segmenter):
    holding, release, cancel = threading.Event(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(segmenter.segment, phantom(), progress=lambda _: (holding.set(), release.wait(60)))
        assert holding.wait(60)
        waiting = pool.submit(segmenter.segment, phantom(), cancel=cancel)
        cancel.set()
        try:
            assert isinstance(waiting.exception(30), CancelledError) and not first.done()
        finally:
            release.set()
        assert first.result().mask.any()


def test_no_memory_for_the_mask_is_a_refusal(segmenter, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    with monkeypatch.context() as patch:
        patch.setattr("runtime.support.memory._LARGE_BYTES", 1)
        patch.setattr(mmap, "mmap", refuse)
        with pytest.raises(SegmentationError, match="not enough memory"):
            segmenter.segment(phantom())
    assert segmenter.segment(phantom()).mask.any()


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("numba.np.arraymath", "scipy.linalg"), ("nibabel", "pydicom"), ("openvino", "openvino.tools.ovc")],
)
def test_a_library_loads_without_its_unwanted_part_which_others_can_still_import(module, unwanted):
    script = f"""
import importlib.util, sys
from runtime.support.optional import import_without
import_without({module!r}, {unwanted!r})
print({unwanted!r} in sys.modules, importlib.util.find_spec({unwanted!r}) is not None)
"""
    assert run(sys.executable, "-c", script).stdout.split() == ["False", "True"]
