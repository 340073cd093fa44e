"""`slabseg import`: what it takes, what it refuses, and the files that it writes. The networks are untrained."""

import json
import os
import pickle
import re
import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from export.importers import program
from export.importers.nnunet import trained
from runtime import ModelError, Scan, ScanError, Segmenter, read_scan
from runtime.backends import open_backend
from runtime.backends.network import sampled
from runtime.backends.tensorrt.engine import build_engine
from runtime.backends.torch.interpreter import Interpreter
from runtime.cli import main
from runtime.model.file import Model, relative_error
from tests import oracles
from tests.dicom_series import save_series, series_of
from tests.models import edited
from tests.oracles import data_set_for, imported, plans_for, save, trunk, write_results
from tests.processes import ROOT, run_script

SMALL = (18, 26, 28)
KINDS = {
    "plain": (plans_for(), data_set_for()),
    "residual": (plans_for(network=oracles.RESIDUAL), data_set_for()),
    "2d": (plans_for((24, 32)), data_set_for()),
    "many classes": (plans_for(), data_set_for({"background": 0} | {str(n): n for n in range(1, 20)})),
}


def untrained(plans, data_set, configuration=None, trainer="nnUNetTrainer"):
    """A checkpoint of the network that nnU-Net builds from these plans."""
    oracles.need_oracles()
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerBN import nnUNetTrainerBN
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    torch.manual_seed(0)
    manager = PlansManager(json.loads(json.dumps(plans)))
    settings = manager.get_configuration(configuration or next(iter(plans["configurations"])))
    build = (nnUNetTrainerBN if trainer.endswith("BN") else nnUNetTrainer).build_network_architecture
    network = build(manager, settings, len(data_set["channel_names"]), len(data_set["labels"]), False).eval()
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if name.endswith(("weight", "var")) else tensor.normal_(0, 0.3)
    checkpoint = {"network_weights": network.state_dict(), "trainer_name": trainer, "init_args": {}}
    return checkpoint | {"inference_allowed_mirroring_axes": None}, network


def assert_computes(model, network):
    """Against nnU-Net's own module, which the import's own check does without."""
    (ours,) = model.networks
    probe, head = ours.reference()[0], ours.head()
    with torch.no_grad():
        theirs = network(torch.from_numpy(probe)[None].squeeze(2)).reshape(-1, *probe.shape[1:]).numpy()
    for backend in ("torch", "numba"):
        output = open_backend(ours, backend, "cpu").lanes[0].run(probe)
        logits = output if head is None else output @ head[:, :-1].T + head[:, -1]
        np.testing.assert_allclose(np.moveaxis(logits, 3, 0), theirs, atol=2e-3 * np.ptp(theirs))


@pytest.fixture
def folder(tmp_path):
    return write_results(tmp_path / "results", *KINDS["plain"], [untrained(*KINDS["plain"])[0]])


@pytest.fixture
def refusal(tmp_path, capsys):
    def run(source, *options):
        assert program.main([str(source), "-o", str(tmp_path / "refused.slabseg"), *options]) == ModelError.exit_status
        (line,) = capsys.readouterr().err.splitlines()
        assert not (tmp_path / "refused.slabseg").exists()
        return line

    return run


@pytest.mark.parametrize(
    ("kind", "trainer"), [*((kind, "nnUNetTrainer") for kind in KINDS), ("plain", "nnUNetTrainerBN")]
)
def test_every_backend_computes_nnunets_network_and_an_engine_builds(tmp_path, kind, trainer):
    checkpoint, network = untrained(*KINDS[kind], trainer=trainer)
    model = Model.load(imported(write_results(tmp_path, *KINDS[kind], [checkpoint]), tmp_path / "m.slabseg"))
    assert_computes(model, network)
    assert bool(model.spec.patches.parts[0].features) == (kind == "many classes")
    probe, expected = model.reference()
    for name in ("numba", "openvino", "onnxruntime", "torch"):
        backend = open_backend(model.networks[0], name, "cpu", threads=1)
        assert relative_error(backend.lanes[0].sample(probe), expected) < (
            1e-4 if backend.precision == "fp32" else 0.04
        )
    half = Interpreter(model.graph("fp16"), torch.device("cpu"))(torch.from_numpy(probe)[None])[0].numpy()
    assert relative_error(sampled(half), expected) < 0.01
    library = pytest.importorskip("tensorrt_rtx", reason="needs the [rtx] extra")
    assert len(build_engine(library, model.networks[0], 512, for_this_gpu=False)) > 10_000


@pytest.mark.filterwarnings("ignore:Detected old nnU-Net plans")
def test_real_plans_import_but_for_their_cascades(shared, tmp_path, refusal):
    """Each keeps its stages, kernels and strides, with few features and its smallest patch."""
    files = sorted((shared / "models" / "plans").glob("*.json"))
    assert files
    for number, file in enumerate(files):
        plans = json.loads(file.read_bytes()) | {"dataset_name": f"Dataset{number:03}"}
        for settings in plans["configurations"].values():
            given = settings.get("architecture", {}).get("arch_kwargs", {})
            given |= {"features_per_stage": [2 + stage // 3 for stage in range(given.get("n_stages", 0))]}
            settings |= (
                {"UNet_base_num_features": 2, "unet_max_num_features": 4} if "UNet_class_name" in settings else {}
            )
            if strides := given.get("strides") or settings.get("pool_op_kernel_sizes"):
                settings["patch_size"] = (np.prod(strides, axis=0) * (1, 2, 2)[-len(strides[0]) :]).tolist()
        channels = len(plans["configurations"]["3d_fullres"]["normalization_schemes"])
        data_set = data_set_for(channels=[f"channel {n}" for n in range(channels)])
        for name in plans["configurations"]:
            checkpoint, network = untrained(plans, data_set, name)
            source = write_results(tmp_path, plans, data_set, [checkpoint], configuration=name)
            if "cascade" in name:
                assert f"{name} is a cascade" in refusal(source)
            else:
                assert_computes(Model.load(imported(source, tmp_path / "m.slabseg", "--orientation", "RAS")), network)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"DefaultPreprocessor"', '"MyPreprocessor"', "preprocessor MyPreprocessor"),
        ("dynamic_network_architectures.architectures.unet.Plain", "mine.Plain", "network mine.PlainConvUNet"),
        ("CTNormalization", "MyNormalization", "normalisation MyNormalization"),
        ("SimpleITKIO", "NaturalImage2DIO", "reader NaturalImage2DIO"),
        ("resample_data_or_seg_to_shape", "my_resampling", "my_resampling"),
        ("torch.nn.LeakyReLU", "torch.nn.GELU", "GELU"),
        ('"conv_bias": true', '"conv_bias": true, "nonlin_first": true', "nonlin_first"),
        ('"data_identifier"', '"previous_stage": "3d_lowres", "data_identifier"', "is a cascade"),
        ('"data_identifier"', '"inherits_from": "3d_fullres", "data_identifier"', "inherits from itself"),
        ("[8, 16, 16]", "[8, 16, 32]", "nnUNetTrainer is a custom one"),
        ("[16, 24, 24]", "[16, 24, 25]", "no multiple"),
        ('"patch_size"', '"size"', "lack 'patch_size'"),
        ("{", "", "not valid JSON"),
    ],
)
def test_what_is_not_stock_is_refused_by_name(folder, refusal, old, new, named):
    (folder / "plans.json").write_text((folder / "plans.json").read_text().replace(old, new))
    assert named in refusal(folder)


def test_a_wrong_source_or_option_says_what_would_be_right(folder, tmp_path, refusal):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "an nnU-Net v2 results folder" in refusal(folder / "dataset.json")
    assert "no fold 3 with checkpoint_final.pth; it has 0" in refusal(folder, "--folds", "3")
    assert "--checkpoint can name checkpoint_final.pth" in refusal(folder, "--checkpoint", "checkpoint_best.pth")
    assert "--fast does not apply" in refusal(folder, "--fast")
    assert "three letters such as RAS" in refusal(folder, "--orientation", "RAL")
    write_results(tmp_path / "results", *KINDS["2d"], [untrained(*KINDS["2d"])[0]])
    assert "nnUNetTrainer__nnUNetPlans__2d, nnUNetTrainer__nnUNetPlans__3d_fullres" in refusal(tmp_path / "results")
    model = Model.load(imported(tmp_path / "results", tmp_path / "m.slabseg", "--configuration", "2d"))
    assert model.spec.patches.parts[0].window.size == (1, 24, 32)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_neither_a_checkpoint_nor_post_processing_can_run_code(folder, tmp_path, refusal):
    trap, path = Trap(tmp_path / "sprung"), folder / "fold_0" / "checkpoint_final.pth"
    (folder / "postprocessing.pkl").write_bytes(pickle.dumps(([trap], [{}])))
    assert "mkdir" in refusal(folder)
    torch.save(torch.load(path) | {"logging": trap}, path)
    assert "mkdir" in refusal(folder)
    path.write_bytes(path.read_bytes()[:1000])
    assert "damaged" in refusal(folder)
    assert not (tmp_path / "sprung").exists()


def test_a_graph_that_differs_from_its_source_is_not_written(folder, refusal, monkeypatch):
    def mistaken(*arguments, lower=trained.lower, **options):
        model = lower(*arguments, **options)
        next(node for node in model.graph.node if node.op_type == "LeakyRelu").attribute[0].f = 0.1
        return model

    monkeypatch.setattr(trained, "lower", mistaken)
    assert "differs from its source network" in refusal(folder)


def test_dicom_needs_the_training_orientation_and_then_keeps_its_sides(folder, tmp_path):
    training = save(tmp_path / "training.nii.gz", trunk(SMALL)[0], orientation="RAS")
    flipped = read_scan(save(tmp_path / "flipped.nii.gz", trunk(SMALL)[0], orientation="LPS"))
    save_series(series_of(Scan(flipped.voxels, flipped.affine)), tmp_path / "series")
    unaware = Segmenter(imported(folder, tmp_path / "unaware.slabseg"))
    expected = unaware.segment(training)
    assert expected.warnings[0].code == "orientation_assumed" and "RAS" in expected.warnings[0]
    with pytest.raises(ScanError, match="left and right swapped"):
        unaware.segment(tmp_path / "series")
    aware = Segmenter(imported(folder, tmp_path / "aware.slabseg", "--training-scan", training))
    result = aware.segment(tmp_path / "series")
    np.testing.assert_array_equal(result.mask[:, ::-1, ::-1], expected.mask)
    assert "orientation_assumed" not in [warning.code for warning in result.warnings]


def test_the_card_has_origin_and_licence_and_the_model_runs_without_pytorch(folder, tmp_path):
    path = imported(folder, tmp_path / "m.slabseg", "--licence", "CC BY 4.0", "--name", "trunk")
    card = Model.load(path).card
    assert all(text in card for text in ("# trunk", "nnU-Net v2: Dataset001_Trunk", "Licence: CC BY 4.0"))
    assert tmp_path.name.encode() not in path.read_bytes()
    script = "import sys; sys.modules['torch'] = None; print(Segmenter(sys.argv[1]).segment(sys.argv[2]).mask.shape)"
    assert run_script(script, path, save(tmp_path / "ct.nii.gz", trunk(SMALL)[0])).stdout.strip() == str(SMALL)


def test_a_file_that_is_changed_or_hostile_is_refused(folder, tmp_path):
    path = imported(folder, tmp_path / "m.slabseg")
    model, data = Model.load(path), path.read_bytes()
    travelled = pickle.loads(pickle.dumps(model))
    path.unlink()
    with pytest.raises(ModelError, match="changed or removed"):
        model.graph("fp32")
    (graph := travelled.graph("fp32")).graph.node[1].op_type = "Loop"
    with pytest.raises(ModelError, match="not allowed"):
        Segmenter(Model.from_bytes(edited(data, {"graph-0.onnx": graph.SerializeToString()})))
    (graph := travelled.graph("fp32")).graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    with pytest.raises(ModelError, match="outside the file"):
        Segmenter(Model.from_bytes(edited(data, {"graph-0.onnx": graph.SerializeToString()})))
    with pytest.raises(ModelError, match="not the model's labels"):
        replace(model.spec, label_values=(1, 2, 9))


def test_the_walk_throughs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plans, data_set = KINDS["plain"]
    plans, checkpoint = plans | {"dataset_name": "Dataset003_Liver"}, untrained(plans, data_set)[0]
    write_results(tmp_path / "nnUNet_results", plans, data_set, [checkpoint] * 2)
    weights = tmp_path / ".totalsegmentator" / "nnunet" / "results"
    for number in (291, 292, 293, 294, 295, 297):
        labels = data_set_for({"background": 0} | {str(n): n for n in range(1, 118 if number == 297 else 19)})
        grid = plans_for(spacing=[3.0 if number == 297 else 1.5] * 3)
        oracles.totalsegmentator_folder(
            weights, "total", number == 297, number, grid, labels, untrained(grid, labels)[0]
        )
    (images := tmp_path / "nnUNet_raw" / "Dataset003_Liver" / "imagesTr").mkdir(parents=True)
    scan = read_scan(save(images / "liver_0_0000.nii.gz", trunk(SMALL)[0], orientation="LPS"))
    save_series(series_of(Scan(scan.voxels, scan.affine)), tmp_path / "ct")
    page = (ROOT / "docs/importing.md").read_text(encoding="utf-8").replace("\\\n", "").replace("~/", "")
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^ *slabseg (.*)", page, re.MULTILINE)]
    assert len(commands) > 5
    for words in commands:
        assert main(words) == 0
        assert "-o" not in words or (tmp_path / words[words.index("-o") + 1]).exists()
