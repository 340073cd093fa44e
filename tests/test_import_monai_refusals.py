"""What a bundle may not do, and what cannot be imported, is refused in one line that names it."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import bundles
from tests.bundles import (
    ARGMAX,
    INFERER,
    SPACE,
    TURN,
    UNET,
    built,
    config_for,
    on_image,
    on_scores,
    refusal,
    write_bundle,
)
from tests.oracles import imported

SIGMOID = on_scores("Activationsd", sigmoid=True), on_scores("AsDiscreted", threshold=0.5)


@pytest.fixture(scope="module")
def weights():
    bundles.need_monai()
    return built(UNET).state_dict()


class Touching:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [False, True])
def test_none_of_a_bundles_code_runs_until_it_is_trusted(tmp_path, weights, capsys, zipped):
    marks = {name: tmp_path / name for name in ("imported", "evaluated", "run")}
    touch = {name: f"open({str(path)!r}, 'w').close()" for name, path in marks.items()}
    config = config_for(inferer=INFERER | {"overlap": f"${touch['evaluated']} or 0.5"})
    config |= {"imports": ["$import scripts"], "initialize": [f"${touch['run']}"], "run": [f"${touch['run']}"]}
    root = write_bundle(tmp_path / "bundle", config, weights)
    (root / "scripts.py").write_text(touch["imported"])
    source = Path(shutil.make_archive(tmp_path / "zipped", "zip", root)) if zipped else root
    assert "--trust-bundle" in refusal(capsys, source)
    assert not any(path.exists() for path in marks.values())
    imported(source, tmp_path / "model.slabseg", "--trust-bundle")
    assert [name for name, path in marks.items() if path.exists()] == ["imported", "evaluated"]
    assert not (root / "__pycache__").exists()


@pytest.mark.parametrize("network", ["@layers", "$torch.load(@bundle_root + '/models/model.pt', weights_only=False)"])
def test_a_checkpoint_cannot_run_code_even_in_a_trusted_bundle(tmp_path, weights, capsys, network):
    content = {"model": weights, "extra": Touching(tmp_path / "mark")}
    root = write_bundle(tmp_path / "bundle", config_for() | {"net": network}, content)
    assert "model.pt holds" in (line := refusal(capsys, root, "--trust-bundle")) or "UnpicklingError" in line
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"before": [on_image("GaussianSmoothd")]}, "the transform GaussianSmoothd cannot"),
        ({"before": [on_image("scripts.Spacingd", pixdim=1)]}, "the transform scripts.Spacingd cannot"),
        ({"before": ["$monai.transforms.Flipd('image')"]}, "the transform Flipd is made by Python"),
        ({"before": [SPACE | {"diagonal": True}]}, "Spacingd cannot be imported with diagonal = True"),
        ({"before": [SPACE | {"mode": 3}]}, "Spacingd: the mode 3"),
        ({"before": [on_image("Spacingd")]}, "pixdim"),
        ({"before": [on_image("CastToTyped", dtype="$torch.uint8")]}, "rounded to torch.uint8"),
        ({"before": [on_image("CropForegroundd", source_key="label")]}, "crops by label"),
        (
            {"before": [on_image("CropForegroundd", source_key="image", select_fn="$lambda x: x > x.mean()")]},
            "fixed threshold",
        ),
        ({"before": [TURN | {"axcodes": "@absent"}]}, "absent"),
        ({"after": [ARGMAX, on_scores("FillHolesd")]}, "the transform FillHolesd cannot"),
        ({"after": [ARGMAX, on_scores("Lambdad", func="$lambda x: x.flip(1)")]}, "by that voxel alone"),
        ({"after": [*SIGMOID, on_scores("Lambdad", func="$lambda x: x.sum(0, keepdim=True)")]}, "ranks the classes"),
        ({"after": [ARGMAX, on_scores("KeepLargestConnectedComponentd", num_components=2)]}, "num_components = 2"),
        ({"inferer": {"_target_": "PatchInferer"}}, "the inferer PatchInferer"),
        ({"inferer": {"_target_": "SimpleInferer"}}, "runs each scan whole"),
        ({"inferer": INFERER | {"roi_size": [24, 24, -1]}}, "must be fixed"),
        ({"inferer": INFERER | {"roi_size": 15}}, "returns the shape [1, 4, 16, 16, 16] for [1, 1, 15, 15, 15]"),
        ({"network": UNET | {"num_res_units": 2}}, "does not fit model.pt"),
        ({"network": UNET | {"_target_": "scripts.Absent"}}, "scripts.Absent cannot be built"),
    ],
)
def test_what_cannot_be_imported_is_named(tmp_path, weights, capsys, parts, message):
    assert message in refusal(capsys, write_bundle(tmp_path / "bundle", config_for(**parts), weights), "--trust-bundle")


def test_missing_and_damaged_files(tmp_path, weights, capsys):
    root = write_bundle(tmp_path / "bundle", config_for(), weights)
    assert "takes no --orientation" in refusal(capsys, root, "--trust-bundle", "--orientation", "LPS")
    (root / "models" / "model.pt").rename(root / "models" / "best.pt")
    assert "lacks its weights, models/model.pt; --checkpoint can name best.pt" in refusal(
        capsys, root, "--trust-bundle"
    )
    imported(root, tmp_path / "best.slabseg", "--trust-bundle", "--checkpoint", "best.pt")
    torch.jit.trace(torch.nn.ReLU(), torch.zeros(1)).save(root / "models" / "model.pt")
    assert "no PyTorch checkpoint of plain weights" in refusal(capsys, root, "--trust-bundle")
    (root / "configs" / "inference.json").write_text('{"a": 1,}')
    assert "inference.json cannot be read" in refusal(capsys, root, "--trust-bundle")
    (root / "configs" / "inference.json").unlink()
    assert "does not say how it is run" in refusal(capsys, root, "--trust-bundle")
