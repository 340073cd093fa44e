"""The GPU backends on real hardware. The same tests run on PyTorch's CPU backend, which keeps them honest."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from export.convert import from_model
from export.networks import ARCHITECTURES
from export.networks.eager import eager_backend
from runtime import Scan, Segmenter
from runtime.backends import CANDIDATES, open_backend
from runtime.backends.base import AbsentError
from runtime.model.file import Model, relative_error
from runtime.pipeline.run import segment_scan
from tests.graphs import patch_network, small_nnunet
from tests.head import head_without_readers
from tests.models import DENSE, SENSOR, tiny_model
from tests.phantoms import phantom

pytestmark = pytest.mark.gpu
TARGETS = [(name, device) for name, device, *_ in CANDIDATES if device == "cuda" or name == "torch"]


@pytest.fixture(scope="module", params=TARGETS, ids="-".join)
def target(request):
    backend, device = request.param
    try:
        open_backend(tiny_model(), backend, device).close()
    except AbsentError as error:  # One that is present but broken fails.
        pytest.skip(str(error))
    return {"backend": backend, "device": device}


def by_the_network(model, scan, **options):
    """From the PyTorch network on the CPU, which shares no code with any backend."""
    return segment_scan(scan, model.spec, eager_backend(from_model(model)[0], model.spec.slabs), **options)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_gives_the_cpus_probabilities(target, arch):
    model = tiny_model(replace(SENSOR if arch == "sensor3d" else DENSE, arch=arch, width=8, classes=2))
    with Segmenter(model, **target) as segmenter:
        for scan in (phantom(), phantom((5, 70, 16))):
            expected = by_the_network(model, scan, probabilities=True)
            result = segmenter.segment(scan, probabilities=True)
            assert result.backend == target["backend"] and result.device.startswith(target["device"])
            np.testing.assert_allclose(result.probabilities, expected.probabilities, atol=0.01)


def test_threads_share_it_and_wide_planes_are_tiled(target):
    """cuDNN chooses its kernels for each thread, so voxels at the threshold may differ."""
    scans = [phantom((5 + n, 20, 40 + 90 * n)) for n in range(8)]
    with Segmenter(tiny_model(), **target) as segmenter, ThreadPoolExecutor(8) as pool:
        serial = [segmenter.segment(scan).mask for scan in scans]
        for expected, result in zip(serial, pool.map(segmenter.segment, scans), strict=True):
            assert np.mean(result.mask != expected) < 0.002


def test_a_shape_that_recurs_keeps_its_answer(target):
    """It recurs often enough for the torch backend to capture it."""
    (probe, expected), backend = tiny_model().reference(), open_backend(tiny_model(), **target)
    for number in range(40):
        backend.lanes[number % 2 - 1].run(probe * 0)
        assert relative_error(backend.lanes[number % 2 - 1].run(probe), expected) < 0.04


@pytest.mark.parametrize("name", Model.shipped())
def test_fp32_reproduces_each_shipped_model_closer_than_tf32_could(target, name):
    model = Model.load(name)
    backend, (probe, expected) = open_backend(model, **target, precision="fp32"), model.reference()
    assert backend.precision == "fp32" and relative_error(backend.lanes[0].run(probe), expected) < 1e-4


def test_the_brain_model_gives_the_cpus_mask_of_a_real_head(target):
    scan, model = head_without_readers(), Model.load("brain")
    mask, expected = Segmenter(model, **target).segment(scan).mask, by_the_network(model, scan).mask
    assert 2 * (mask & expected).sum() / (mask.sum() + expected.sum()) > 0.995


def test_a_fixed_graph_of_several_channels_runs(target):
    network = patch_network()
    assert relative_error(open_backend(network, **target).lanes[0].run(network.probe), network.expected) < 0.01


@pytest.mark.parametrize("options", [{}, {"folds": 2, "residual": True}], ids=["features", "folds"])
@pytest.mark.parametrize(("precision", "least"), [("auto", 0.97), ("fp32", 0.999)])
def test_an_imported_model_gives_the_cpus_mask(target, options, precision, least):
    """Random weights make near ties everywhere, which is the worst case. Its patches recur enough to be captured."""
    model, noise = small_nnunet(**options), np.random.default_rng(0).standard_normal((30, 40, 36))
    scan = Scan(8 * gaussian_filter(noise, 2).astype(np.float32), np.eye(4))
    expected = Segmenter(model, backend="onnxruntime", device="cpu").segment(scan).mask
    with Segmenter(model, **target, precision=precision) as segmenter:
        for _ in range(2):
            assert len(np.unique(expected)) > 3 and np.mean(segmenter.segment(scan).mask == expected) > least
