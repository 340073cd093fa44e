"""The GPU backends on real hardware. The same tests run on PyTorch's CPU backend, which keeps them honest."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from export.networks import ARCHITECTURES
from runtime import BackendError, Segmenter
from runtime.backends import CANDIDATES, open_backend
from tests.models import DENSE, SENSOR, tiny_model
from tests.phantoms import phantom

pytestmark = pytest.mark.gpu
TARGETS = [(name, device) for name, device, *_ in CANDIDATES if device == "cuda" or name == "torch"]


@pytest.fixture(scope="module", params=TARGETS, ids="-".join)
def target(request):
    backend, device = request.param
    try:
        open_backend(tiny_model(), backend, device).close()
    except BackendError as error:
        # Only what is absent is a reason to skip. A backend that is there and fails must fail the test.
        if not any(absent in str(error) for absent in ("no NVIDIA driver", "cannot be imported", "CPU build", "0 GPU")):
            raise
        pytest.skip(str(error))
    return {"backend": backend, "device": device}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_gives_the_cpus_probabilities(target, arch):
    model = tiny_model(replace(SENSOR if arch == "sensor3d" else DENSE, arch=arch, width=8, classes=2))
    with Segmenter(model, **target) as segmenter:
        for scan in (phantom(), phantom((5, 70, 16))):
            expected = Segmenter(model, backend="onnxruntime", device="cpu").segment(scan, probabilities=True)
            result = segmenter.segment(scan, probabilities=True)
            assert result.backend == target["backend"] and result.device.startswith(target["device"])
            np.testing.assert_allclose(result.probabilities, expected.probabilities, atol=0.01)


def test_threads_share_it_and_wide_planes_are_tiled(target):
    scans = [phantom((5 + n, 20, 40 + 90 * n)) for n in range(8)]
    with Segmenter(tiny_model(), **target) as segmenter, ThreadPoolExecutor(8) as pool:
        serial = [segmenter.segment(scan).mask for scan in scans]
        for expected, result in zip(serial, pool.map(segmenter.segment, scans), strict=True):
            np.testing.assert_array_equal(result.mask, expected)
