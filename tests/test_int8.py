import numpy as np
import pytest

from export import int8
from export.labelled.dataset import Dataset
from runtime import ModelError, Segmenter
from runtime.backends import openvino
from runtime.model.file import Model, with_int8
from tests.models import DENSE, SENSOR, model_bytes, tiny_model
from tests.phantoms import phantom

needs_avx2 = pytest.mark.skipif(not openvino.has_exact_int8(), reason="needs a CPU with AVX2")


@needs_avx2
@pytest.mark.parametrize("config", [DENSE, SENSOR])
def test_calibrated_ranges_give_nearly_the_same_probabilities(config):
    ranges = int8.calibrate(tiny_model(config), [phantom()])
    model = Model.from_bytes(with_int8(model_bytes(config), ranges))
    assert model.int8 == ranges and len(ranges) > 3
    small, exact = (
        Segmenter(model, backend=backend, device="cpu").segment(phantom(), probabilities=True)
        for backend in ("openvino", "onnxruntime")
    )
    assert (small.precision, exact.precision) == ("int8", "fp32")
    np.testing.assert_allclose(small.probabilities, exact.probabilities, atol=0.03)


@needs_avx2
@pytest.mark.parametrize(("range_factor", "speed_up", "kept"), [(1, 0, True), (0.05, 0, False), (1, 1e9, False)])
def test_it_is_kept_only_where_masks_survive_and_it_is_faster(shared, monkeypatch, range_factor, speed_up, kept):
    calibrate = int8.calibrate
    monkeypatch.setattr(int8, "CASES", 1)
    monkeypatch.setattr(int8, "MIN_SPEED_UP", speed_up)
    monkeypatch.setattr(
        int8, "calibrate", lambda *a: {k: (lo, hi * range_factor) for k, (lo, hi) in calibrate(*a).items()}
    )
    ranges, verdict = int8.try_int8(Model.load("brain"), Dataset.open(shared / "data" / "brain"))
    assert bool(ranges) == kept and ("kept" if kept else "dropped") in verdict


@pytest.mark.parametrize("ends", [(0, 0), (1, 2), (0, float("nan")), ("a", "b")])
def test_a_nonsensical_range_is_refused(ends):
    with pytest.raises(ModelError, match="damaged"):
        Model.from_bytes(with_int8(model_bytes(), {"input": ends}))
