"""Learning from several channels."""

import json
from dataclasses import replace

import numpy as np
import pytest

from export.convert import from_model, to_model_file
from export.labelled.dataset import Dataset
from export.networks.eager import kept_logits
from runtime import Segmenter, read_scan
from runtime.backends import open_backend
from runtime.model.file import Model
from runtime.model.spec import Channel
from tests.labelled import describe, make_data, options, save
from tests.models import DENSE, SENSOR, random_network, spec_of
from train import evaluate, fit


@pytest.fixture
def data(tmp_path):
    """The T1 shows the body, and only the CT shows which part of it is the top."""
    folder = make_data(tmp_path / "data")
    describe(folder, channel_names={"1": "CT", "0": "T1"})
    for path in folder.glob("labels*/*"):
        label, stem = read_scan(path).voxels, folder / path.parent.name.replace("labels", "images") / path.name[:5]
        save((label > 0).astype(np.int16) * 80 + 9, stem.with_name(f"{stem.name}_0000.nii.gz"))
        save((label == 4).astype(np.int16) * 200 - 100, stem.with_name(f"{stem.name}_0001.nii.gz"))
    return folder


def test_a_label_that_only_the_second_channel_shows_is_learnt(data, tmp_path):
    settings = "width = 8\nbatch = 2\ndepth = 1\nkeep = 1\npatch = [32, 32]\nlearning_rate = 0.01\naugmentation = {}"
    (data / "quick.toml").write_text(settings)
    assert fit.main(options(data, tmp_path / "run", "--arch", "unet2d", "--steps", 200)) == 0
    model = tmp_path / "run/model.slabseg"
    assert evaluate.main(["--model", str(model), "--data", str(data), "--out", str(tmp_path)]) == 0
    assert all(case["dice"] > 0.9 for case in json.loads((tmp_path / "scores.json").read_text())["cases"])
    with Segmenter(model) as segmenter:
        kinds = [(c.name, c.modality, c.normalisation.method) for c in segmenter.model.spec.inputs]
        assert kinds == [("T1", "MR", "percentile"), ("CT", "CT", "window")]
        files = {"CT": data / "imagesTs/case4_0001.nii.gz", "T1": data / "imagesTs/case4_0000.nii.gz"}
        assert set(np.unique(segmenter.segment(files).mask)) == {0, 1, 2}


@pytest.mark.parametrize("config", [DENSE, SENSOR])
def test_the_graph_of_three_channels_equals_the_network(config):
    config, spec = replace(config, channels=3), spec_of(config, 4)
    spec = replace(spec, channels=tuple(Channel(name, spec.modality, spec.normalisation) for name in "abc"))
    model = Model.from_bytes(to_model_file(random_network(config), config, spec, "")[0])
    slab = np.random.default_rng(0).random((3, spec.slabs.depth, 32, 16), np.float32)
    expected = kept_logits(from_model(model)[0], spec.slabs, slab[None])[0]
    for name in ("onnxruntime", "openvino"):
        backend = open_backend(model, name, "cpu", threads=1, precision="fp32")
        np.testing.assert_allclose(backend.lanes[0].run(slab), expected, atol=1e-4)


def test_the_decathlons_one_file_for_all_channels_reads_like_nnunets_several(data):
    dataset = Dataset.open(data)

    def channels():
        case = dataset.cases()[0]
        scan = dataset.read(case)[0]
        return [channel.voxels for channel in (scan, *dataset.read_others(case, scan))]

    separate, paths = channels(), sorted(data.glob("imagesTr/case0_*"))
    save(np.stack(separate), data / "imagesTr/case0.nii.gz")
    for path in paths:
        path.unlink()
    np.testing.assert_array_equal(channels(), separate)


def test_a_channel_on_another_grid_is_named_before_training(data, tmp_path, capsys):
    path = data / "imagesTr/case1_0001.nii.gz"
    save(read_scan(path).voxels[1:], path)
    assert fit.main(options(data, tmp_path / "run")) == 1
    assert "case1_0001.nii.gz is not on its image's grid" in capsys.readouterr().err
