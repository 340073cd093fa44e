"""The graphs that GPUs get for imported models, which return only each voxel's best classes, run on the CPU."""

import numpy as np
import pytest
import torch

from runtime import BackendError, Segmenter, backends, read_scan
from runtime.backends import open_backend
from runtime.backends.onnxruntime import import_onnxruntime
from runtime.backends.shortlist import CHANNELS, CLASSES, LISTED, STEPS, Shortlisted, shortlisted
from runtime.backends.tensorrt.engine import build_engine
from runtime.model.file import INPUT, Model
from runtime.pipeline.kernels.blend import unlist
from runtime.pipeline.run import segment_scan
from tests import oracles
from tests.models import as_on_a_gpu
from tests.oracles import data_set_for, imported, plans_for, save, trunk, write_results

BANDS = 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two folds whose heads are widened to twelve classes: each organ, and near copies of it that compete."""
    oracles.need_oracles()
    root, random = tmp_path_factory.mktemp("shortlist"), torch.Generator().manual_seed(0)
    trained = oracles.train(root, plans_for(features=(16, 16, 16)), data_set_for())
    folds = []
    for _ in range(2):
        weights = dict(trained["network_weights"])
        for name in [name for name in weights if ".seg_layers." in name]:
            copies = weights[name].repeat_interleave(BANDS // 4, dim=0)
            weights[name] = copies + 0.1 * torch.randn(copies.shape, generator=random)
        folds.append(trained | {"network_weights": weights})
    labels = {"background": 0} | {f"class {n}": n for n in range(1, BANDS)}
    folder = write_results(root / "results", plans_for(features=(16, 16, 16)), data_set_for(labels), folds)
    return Model.load(imported(folder, root / "model.slabseg"))


def test_folds_and_mirror_images_of_shortlists_give_the_whole_graphs_mask(model, tmp_path):
    scan = read_scan(save(tmp_path / "scan.nii.gz", trunk((20, 40, 44))[0], (2.3, 1.5, 1.6)))
    whole = Segmenter(model, device="cpu", precision="fp32").segment(scan).mask
    listed = segment_scan(scan, model.spec, as_on_a_gpu(model)).mask
    # Every voxel is a near tie here, which is the worst case.
    assert len(np.unique(whole)) > 4 and oracles.agreement(listed, whole) >= 0.985


def test_it_lists_the_best_logits_and_gives_the_others_the_last(model):
    whole = model.networks[0]
    probe = whole.reference()[0]
    expected, listed = (
        open_backend(net, "onnxruntime", "cpu").lanes[0].run(probe) for net in (whole, shortlisted(whole))
    )
    assert listed.shape == (*expected.shape[:3], CHANNELS)
    unlist(listed, logits := np.empty_like(expected))
    ranked = np.sort(expected)
    np.testing.assert_allclose(np.sort(logits)[..., -LISTED:], ranked[..., -LISTED:], atol=1 / STEPS)
    np.testing.assert_allclose(logits.min(axis=3), ranked[..., -LISTED], atol=1 / STEPS)
    best = np.take_along_axis(expected, logits.argmax(axis=3)[..., None], axis=3)
    np.testing.assert_allclose(best, ranked[..., -1:], atol=1.01 / STEPS)


def test_it_survives_fp16_and_an_engine_builds(model):
    network = shortlisted(model.networks[0])
    probe, expected = network.reference()
    session = import_onnxruntime().InferenceSession(network.graph("fp16").SerializeToString())
    assert network.error_of(session.run(None, {INPUT: probe[None]})[0][0], expected) < 0.01
    library = pytest.importorskip("tensorrt_rtx", reason="needs the [rtx] extra")
    assert len(build_engine(library, network, 512, for_this_gpu=False)) > 10_000


def test_a_backend_that_mixes_up_the_classes_is_refused(model):
    network = shortlisted(model.networks[0])
    backend = open_backend(network, "onnxruntime", "cpu")
    wait = backend.lanes[0].wait
    backend.lanes[0].wait = lambda: (keys := wait()) - keys % CLASSES + (keys % CLASSES + 3) % BANDS
    with pytest.raises(BackendError, match="off the model's reference"):
        backend.verified(network)


@pytest.mark.parametrize("spoilt", [(0, 2**24), (0, np.nan), (LISTED, np.nan), (LISTED - 1, -1e30)])
def test_a_logit_that_cannot_be_listed_is_not_taken_for_a_class(spoilt):
    listed = (CLASSES + 1) * np.arange(CHANNELS, 0, -1, np.float32).reshape(1, 1, 1, -1)
    listed[..., spoilt[0]] = spoilt[1]
    unlist(listed, logits := np.zeros((1, 1, 1, BANDS), np.float32))
    assert np.isnan(logits).all()


@pytest.mark.parametrize(
    ("backend", "precision", "is_shortlisted"),
    [("onnxruntime", "auto", True), ("onnxruntime", "fp32", False), ("torch", "auto", False)],
)
def test_a_gpu_gets_them_unless_it_blends_or_fp32_is_asked_for(model, monkeypatch, backend, precision, is_shortlisted):
    given, on_any_device = [], backends._open

    def on_the_cpu(network, candidate, gpu, *settings):
        given.append(isinstance(network, Shortlisted))
        return on_any_device(network, candidate, None, *settings)

    monkeypatch.setattr(backends, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(backends, "_open", on_the_cpu)
    Segmenter(model, backend=backend, device="cuda", precision=precision).close()
    assert given[0] == is_shortlisted
