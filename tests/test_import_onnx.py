"""Described ONNX networks, in the forms that exporters write them, and on every backend."""

import re
import shlex
import warnings
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from export.importers.onnx.graph import FixedGraph, Layout
from runtime import Segmenter
from runtime.backends import open_backend
from runtime.backends.tensorrt.engine import build_engine
from runtime.cli import main as slabseg
from runtime.model.file import relative_error
from runtime.model.patch_graph import check_plain, to_half
from tests import bundles, oracles
from tests.bundles import (
    INFERER,
    UNET,
    assert_agree,
    built,
    config_for,
    monai_mask,
    refusal,
    scan_file,
    trained,
    write_bundle,
)
from tests.oracles import agreement, imported, read_mask, trunk
from tests.processes import ROOT, need

PAGE = (ROOT / "docs" / "importing-monai-onnx.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1]
LIKE_THE_BUNDLE = {"axes": '"xyz"', "spacing": "[2.0, 2.1, 1.9]", "patch": "[24, 24, 16]", "pipeline": '"monai"'}
LIKE_THE_BUNDLE |= {"blending": '"constant"'}


def described(folder, **changes):
    """The page's example. None removes a setting."""
    lines = [line for line in EXAMPLE.splitlines() if line.partition(" =")[0] not in changes]
    added = [f"{key} = {value}" for key, value in changes.items() if value is not None]
    (folder / "trunk.toml").write_text("\n".join(added + lines))
    return folder / "trunk.toml"


class Wrapped(torch.nn.Module):
    def __init__(self, network, run):
        super().__init__()
        self.network, self.run = network, run

    def forward(self, patch):
        return self.run(self.network, patch)


def exported(folder, network, shape=(1, 1, 24, 24, 16), *, opset=17, free=(), run=lambda network, x: network(x)):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": ["in"], "dynamic_axes": {"in": list(free)}, "opset_version": opset, "dynamo": False}
        torch.onnx.export(Wrapped(network, run).eval(), (torch.zeros(shape),), folder / "trunk.onnx", **options)
    return folder / "trunk.onnx"


def model_from(source, **changes):
    return imported(source, source.with_suffix(".slabseg"), "--describe", described(source.parent, **changes))


@pytest.fixture(scope="module")
def network():
    bundles.need_monai()
    return trained(built(UNET))


@pytest.fixture(scope="module")
def case(network, tmp_path_factory):
    """A scan, and MONAI's mask of it."""
    folder = tmp_path_factory.mktemp("case")
    files = [scan_file(folder)]
    return files, monai_mask(write_bundle(folder / "bundle", config_for(), network.state_dict()), files, folder / "out")


def reversed_axes(network, x):
    return network(x.permute(0, 1, 4, 3, 2)).permute(0, 1, 4, 3, 2)


FORMS = {
    "opset 9": ({"opset": 9}, {"patch": None}),
    "opset 11, free sizes": ({"opset": 11, "free": (0, 2, 3, 4), "shape": (1, 1, 8, 8, 8)}, {}),
    "opset 20, deep supervision": ({"opset": 20, "run": lambda network, x: (network(x), network(x)[..., ::2])}, {}),
    "sizes read from the input": (
        {"free": (2, 3, 4), "run": lambda n, x: n(x).flatten(2).view(1, -1, *x.shape[2:])},
        {},
    ),
    "zyx": (
        {"shape": (1, 1, 16, 24, 24), "run": reversed_axes},
        {"axes": '"ZYX"', "spacing": "[1.9, 2.1, 2]", "patch": None},
    ),
    "channels last": (
        {"shape": (1, 24, 24, 16, 1), "run": lambda network, x: network(x.movedim(4, 1)).movedim(1, 4)},
        {"axes": '"xyzc"', "labels": '["Background", "liver", "lesion", "spleen"]'},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_network_gives_monais_mask(tmp_path, network, case, form):
    export, changes = FORMS[form]
    assert_agree(model_from(exported(tmp_path, network, **export), **LIKE_THE_BUNDLE | changes), *case)


def test_half_precision_weights_in_a_file_of_their_own(tmp_path, network, case):
    source = exported(tmp_path, network)
    onnx.save(to_half(onnx.load(source)), source, save_as_external_data=True, size_threshold=0)
    mask = Segmenter(model_from(source, **LIKE_THE_BUNDLE), precision="fp32").segment(case[0]).mask
    assert agreement(mask, case[1]) > bundles.DEFAULT_AGREEMENT


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_a_network_that_returns_probabilities_is_not_activated_twice(tmp_path, network, case, activation):
    def liver_logit(network, x):
        scores = network(x)
        return scores[:, 1:2] - scores[:, :1]

    logits, labels = (liver_logit, {"labels": '"liver"'}) if activation == "sigmoid" else (lambda n, x: n(x), {})
    activate = torch.sigmoid if activation == "sigmoid" else torch.nn.Softmax(1)
    # With one patch there is nothing to blend, so the two must agree.
    settings, results = LIKE_THE_BUNDLE | labels | {"patch": 48}, []
    for run in (logits, lambda network, x: activate(logits(network, x))):
        model = model_from(exported(tmp_path, network, (1, 1, 48, 48, 48), run=run), **settings | {"spacing": 2.1})
        results.append(Segmenter(model, precision="fp32").segment(case[0], probabilities=True))
    assert agreement(results[0].mask, results[1].mask) >= bundles.FP32_AGREEMENT
    assert np.abs(results[0].probabilities - results[1].probabilities).max() < 1e-4


def test_a_2d_network_with_channels_last(tmp_path, case):
    flat = UNET | {"spatial_dims": 2}
    network, inferer = trained(built(flat), flat=True), INFERER | {"_target_": "SliceInferer", "roi_size": [32, 24]}
    space = bundles.SPACE | {"pixdim": [2.0, 2.1, -1]}
    config = config_for((bundles.TURN, space, bundles.WINDOW), network=flat, inferer=inferer | {"spatial_dim": 2})
    theirs = monai_mask(write_bundle(tmp_path / "bundle", config, network.state_dict()), case[0], tmp_path / "out")
    source = exported(tmp_path, network, (1, 24, 32, 1), run=lambda n, x: n(x.permute(0, 3, 2, 1)).permute(0, 3, 2, 1))
    changes = {"axes": '"yxc"', "spacing": "[2.1, 2.0]", "patch": None}
    assert_agree(model_from(source, **LIKE_THE_BUNDLE | changes), case[0], theirs)


@pytest.mark.parametrize(
    "changes",
    [
        {"pipeline": '"nnunet"', "mirror": '"x"', "values": "[1, 2, 3]"},
        {"spacing": None, "resize": "true", "patch": "[32, 40, 48]"},
        {"spacing": 2, "resample_back": '"labels"', "resampling": '"cubic"', "crop_margin": 2},
    ],
)
def test_other_pipelines_find_the_phantoms_organs(tmp_path, network, changes):
    model = model_from(exported(tmp_path, network, free=(2, 3, 4), run=reversed_axes), **changes)
    mask = Segmenter(model).segment(scan_file(tmp_path, "RAS")).mask
    assert agreement(mask, trunk(mask.shape, seed=1)[1]) > 0.75


def test_the_pages_commands(tmp_path, network, monkeypatch):
    write_bundle(tmp_path / "spleen_ct_segmentation", config_for(), network.state_dict())
    exported(tmp_path, network, free=(2, 3, 4), run=reversed_axes)
    described(tmp_path)
    scan_file(tmp_path, "RAS", name="ct")
    monkeypatch.chdir(tmp_path)
    for command in re.findall(r"^slabseg (.*)", PAGE, re.MULTILINE):
        assert slabseg(shlex.split(command)) == 0
    for name in ("spleen", "trunk"):
        mask = read_mask(f"{name}.nii.gz")
        assert agreement(mask, trunk(mask.shape, seed=1)[1]) > 0.8


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("layer"), torch.nn.Conv3d(1, 4, 1), (1, 1, 16, 24, 24))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"orientation": None}, "orientation is missing"),
        ({"orientation": '"RLS"'}, "three letters such as RAS"),
        ({"spacing": None, "spaceing": 2}, "spaceing is not a setting (did you mean spacing?)"),
        ({"spacing": "[1,5, 1,5, 2]"}, "spacing has 5 numbers"),
        ({"spacing": "[1,5, 2]", "axes": '"zyz"'}, "as in zyx"),
        ({"spacing": '"2 mm"'}, "spacing: input should be a valid number, but is '2 mm'"),
        ({"spacing": "0.0015"}, "greater than or equal to 0.01"),
        ({"spacing": "2 mm"}, "line 1"),
        ({"overlap": 50}, "less than or equal to 0.95, but is 50"),
        ({"modality": '"CAT"'}, "must be CT, MR"),
        ({"std": None}, "the method 'fixed' needs std"),
        ({"mean": 3}, "mean belongs under the line [intensity]"),
        ({"patch": "[24, 24, 16]"}, "takes the shape [1, 1, 16, 24, 24], but patch is [24, 24, 16]"),
        ({"axes": '"yx"', "spacing": 1, "patch": 24}, "not a batch, channels and the axes yx"),
        ({"axes": '"zyxc"'}, "and so 24 channels"),
        ({"labels": '["a", "b"]'}, "needs 3 label(s) besides the background, not 2"),
        ({"labels": '["a", "b", "c", "d"]'}, 'activation = "sigmoid"'),
        ({"labels": '["a", "b", "a"]'}, "'a' twice"),
        ({"values": "[1, 2]"}, "values needs 3"),
        ({"threshold": 0.7}, "a softmax takes no threshold"),
        ({"channels": '["T1", "T2"]'}, "takes 1 channel(s)"),
    ],
)
def test_a_mistake_in_the_description_is_named(tmp_path, one_layer, capsys, changes, message):
    assert message in refusal(capsys, one_layer, "--describe", described(tmp_path, **changes))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda network, x: network(x).argmax(1), "ArgMax, which cannot be imported; export it without"),
        (lambda network, x: network(x).sin(), "the operator Sin"),
        (lambda network, x: network(x).mean((2, 3, 4)), "returns the shape [1, 4]"),
        (lambda network, x: network(x) + torch.ones(8), "cannot take a patch of shape [1, 1, 16, 24, 24]"),
    ],
)
def test_a_network_that_cannot_segment_is_refused(tmp_path, capsys, run, message):
    source = exported(tmp_path, torch.nn.Conv3d(1, 4, 1), (1, 1, 8, 8, 8), free=(2, 3, 4), run=run)
    assert message in refusal(capsys, source, "--describe", described(tmp_path))
    assert "patch must give the size" in refusal(capsys, source, "--describe", described(tmp_path, patch=None))


def test_a_missing_description_and_a_damaged_file(tmp_path, one_layer, capsys):
    assert "--describe" in refusal(capsys, one_layer)
    assert "cannot read" in refusal(capsys, one_layer, "--describe", tmp_path / "absent.toml")
    for content in (b"", one_layer.read_bytes()[:90], b"version https://git-lfs.github.com/spec/v1"):
        (tmp_path / "bad.onnx").write_bytes(content)
        assert "no ONNX" in refusal(capsys, tmp_path / "bad.onnx", "--describe", described(tmp_path))


def test_functions_and_settled_branches_are_unfolded_and_names_dropped():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "own" : 1]>
        network (float[1, 1, D, H, W] x) => (float[1, 2, D, H, W] y) <int64 two = {2}> {
            size = Size(x)
            is_large = Greater(size, two)
            chosen = If(is_large) <then_branch = a () => (p) { p = own.Twice(x) },
                                   else_branch = b () => (q) { q = Sin(x) }>
            y = Concat <axis = 1> (x, chosen)
        }
        <domain: "own", opset_import: ["" : 21]>
        Twice (x) => (y) { factor = Constant <value_int = 2> () like = CastLike(factor, x) y = Mul(x, like) }
    """)
    helper.set_metadata_props(model.graph.node[-1], {"stack": "/home/someone/net.py"})
    graph = FixedGraph(model, Layout(1, (2, 3, 4))).converted(None).graph
    assert [node.op_type for node in graph.graph.node] == ["Mul", "Concat"]
    assert [numpy_helper.to_array(tensor).tolist() for tensor in graph.graph.initializer] == [2.0]
    assert b"someone" not in graph.SerializeToString()


@pytest.mark.parametrize("opset", [17, 21])
@pytest.mark.parametrize(
    "body",
    [
        "y = LogSoftmax <axis = 1> (x)",
        "top = GlobalMaxPool(x) y = Sum(x, top, x)",
        'pairs = Einsum <equation = "bchw,bdhv->cbvwd"> (x, x) y = Einsum <equation = "cbvwd,bdhv->bchw"> (pairs, x)',
        *(
            f"large = DepthToSpace <blocksize = 2, mode = {mode}> (x) size = Shape(x) y = Reshape(large, size)"
            for mode in ('"DCR"', '"CRD"')
        ),
    ],
)
def test_rewritten_operators_compute_the_same(body, opset):
    header = f'<ir_version: 10, opset_import: ["" : {opset}]> network (float[1, 8, 3, 5] x) => (float[1, 8, 3, 5] y)'
    model, layout = onnx.parser.parse_model(f"{header} {{ {body} }}"), Layout(8, (3, 1, 5), flat=1)
    converted = FixedGraph(model, layout).converted(lambda x: ReferenceEvaluator(model).run(None, {"x": x})[0])
    check_plain(converted.graph)
    patch = np.random.default_rng(0).normal(size=(1, 8, 3, 1, 5)).astype(np.float32)
    (found,) = ReferenceEvaluator(converted.graph).run(None, {converted.graph.graph.input[0].name: patch})
    np.testing.assert_allclose(found, converted.source(patch), atol=1e-4)


def test_the_nnunet_pipeline_is_that_of_an_imported_nnunet(tmp_path, one_layer):
    oracles.need_oracles()
    plans, data_set = oracles.plans_for(), oracles.data_set_for()
    folder = oracles.write_results(
        tmp_path / "results", plans, data_set, [oracles.train(tmp_path, plans, data_set, steps=1)]
    )
    path = described(tmp_path, pipeline='"nnunet"', spacing=2, mirror='"xyz"')
    numbers = "clip = [{percentile_00_5}, {percentile_99_5}]\nmean = {mean}\nstd = {std}"
    measured = plans["foreground_intensity_properties_per_channel"]["0"]
    path.write_text(path.read_text().partition("clip")[0] + numbers.format(**measured))
    models = imported(folder, tmp_path / "a.slabseg"), imported(one_layer, tmp_path / "b.slabseg", "--describe", path)
    theirs, ours = (Segmenter(model).model.spec.patches.parts[0] for model in models)
    assert (ours.window, ours.steps, ours.interpolate) == (theirs.window, theirs.steps, theirs.interpolate)


KERNELS = {"kernel_size": [3, 3, 3], "strides": [1, 2, 2], "upsample_kernel_size": [2, 2], "filters": [4, 8, 8]}
ARCHITECTURES = {
    "UNet": {"spatial_dims": 3, "channels": [4, 8], "strides": [2], "num_res_units": 1},
    "SegResNet": {"blocks_down": [1, 1], "blocks_up": [1]},
    "SegResNetDS": {"init_filters": 4, "blocks_down": [1, 1], "act": "MISH", "norm": ["GROUP", {"num_groups": 2}]},
    "DynUNet": {"spatial_dims": 3, "deep_supervision": True, **KERNELS},
    "UNETR": {"img_size": 32, "feature_size": 2, "hidden_size": 8, "mlp_dim": 8, "num_heads": 2},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_backend_runs_monais_architectures(tmp_path, name):
    bundles.need_monai()
    need(find_spec("onnxruntime") and find_spec("tensorrt_rtx"), "onnxruntime and TensorRT-RTX")
    import tensorrt_rtx

    entry = {"_target_": name, "in_channels": 1, "out_channels": 4, **ARCHITECTURES[name]}
    config = config_for(network=entry, inferer=INFERER | {"roi_size": 32})
    root = write_bundle(tmp_path / "bundle", config, built(entry).state_dict())
    (network,) = Segmenter(imported(root, tmp_path / "model.slabseg", "--trust-bundle")).model.networks
    probe, expected = network.reference()
    for backend in ("torch", "onnxruntime"):
        with closing(open_backend(network, backend, "cpu", 1, precision="fp32")) as opened:
            assert relative_error(opened.lanes[0].sample(probe), expected) < 1e-3
    assert len(build_engine(tensorrt_rtx, network, 32, for_this_gpu=False)) > 10_000
