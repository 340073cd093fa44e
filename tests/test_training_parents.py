"""Fine-tuning keeps what made the parent safe, and what binds its users."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

from export.checkpoint import Checkpoint
from export.labelled.dataset import Dataset
from export.networks import NetworkConfig
from runtime import cli, read_scan
from runtime.model.file import Model
from tests.labelled import describe, make_ct_data, make_data, options, save
from tests.models import DENSE, tiny_model
from tests.processes import ROOT
from train import fit
from train.parent import inherit, load_weights


def test_the_walk_through_ends_in_a_model_with_its_parents_safeguards_and_terms(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/training.md").read_text("utf-8")
    section = page.split("## Fine-tune on your own cases")[1].split("\n## ")[0]
    data = make_ct_data(tmp_path / "cases")
    (data / "dataset.json").write_text(re.search(r"```json\n(.*?)```", section, re.DOTALL)[1])
    (data / "imagesTs/case4_0000.nii.gz").replace(tmp_path / "new.nii.gz")
    (data / "labelsTs/case4.nii.gz").unlink()
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(line)[1:] for line in re.findall(r"^slabseg .*", section, re.MULTILINE)]
    assert [words[0] for words in commands] == ["evaluate", "train", "evaluate", "segment"]
    for words in commands:
        shorter = {"train": ["--steps", "1"], "segment": ["--accept-implausible"]}.get(words[0], [])
        assert cli.main(words + shorter) == 0
    assert "Wilcoxon" in capsys.readouterr().out and (tmp_path / "liver.nii.gz").exists()

    tuned, liver = Model.load("run/model.slabseg"), Model.load("liver")
    assert (tuned.spec.clean_up, tuned.spec.threshold) == (liver.spec.clean_up, liver.spec.threshold)
    assert liver.sha256 in tuned.card and "Research only" in tuned.card and "CC BY-NC-ND" in tuned.card
    assert Checkpoint.load(tmp_path / "run/last.npz").run["recipe"]["augmentation"]["skulls"] > 0


def test_other_labels_get_a_new_head_and_their_own_clean_up_but_keep_the_terms(tmp_path):
    data = make_ct_data(tmp_path / "data", labels=("body", "top"))
    assert fit.main(options(data, tmp_path / "run", "--steps", 1, "--init", "liver")) == 0
    tuned, liver = Model.load(tmp_path / "run/model.slabseg"), Model.load("liver")
    assert len(tuned.weights()["head.bias"]) == 2 and tuned.spec.clean_up.min_ml < 1
    np.testing.assert_allclose(tuned.weights()["conv_5.weight"], liver.weights()["conv_5.weight"], atol=1e-3)
    assert "Research only" in tuned.card


@pytest.mark.parametrize(("label", "pieces", "inherited"), [("Leber", 1, True), ("kidneys", 2, False)])
def test_a_renamed_label_keeps_the_clean_up_unless_that_would_cut_it(tmp_path, label, pieces, inherited):
    data = make_ct_data(tmp_path / "data", labels=(label,))
    for path in data.glob("*Tr/*"):
        voxels = read_scan(path).voxels
        save(np.concatenate([voxels, voxels[..., ::2]][:pieces], axis=2), path, np.diag([8.0, 8, 8, 1]))
    assert ("clean_up" in inherit(Model.load("liver"), Dataset.open(data), {})) == inherited


def test_the_same_labels_in_another_order_keep_their_heads(tmp_path):
    parent = tiny_model(replace(DENSE, classes=2), 4)
    data = make_data(tmp_path / "data")
    describe(data, labels=dict(zip(parent.spec.labels, (4, 1), strict=True)))
    network = NetworkConfig(**parent.network).build()
    load_weights(parent, Dataset.open(data), network)
    np.testing.assert_array_equal(network.head.weight.detach(), parent.weights()["head.weight"][::-1])


@pytest.mark.parametrize(("model", "make"), [("liver", make_data), ("brain", make_ct_data)])
def test_another_modality_is_refused(tmp_path, capsys, model, make):
    assert fit.main(options(make(tmp_path / "data"), tmp_path / "run", "--init", model)) == 1
    assert f"the {model} model is for" in capsys.readouterr().err and not (tmp_path / "run").exists()
