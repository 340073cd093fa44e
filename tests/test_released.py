"""What users stored with a released version still opens, whole."""

import numpy as np
import pytest
import torch

from export.checkpoint import Checkpoint
from runtime import Segmenter
from runtime.cli import main
from tests.archives import assert_mask_of, numbered_scan, table
from tests.phantoms import phantom
from tests.released import FOLDER
from tests.released.batch import unpack_batch


@pytest.fixture(scope="module")
def answers():
    with np.load(FOLDER / "answers.npz") as archive:
        return dict(archive)


@pytest.mark.parametrize("network", ["unet", "sensor3d"])
def test_a_format_1_model_gives_the_probabilities_that_it_gave(network, answers):
    with Segmenter(FOLDER / f"model-1-{network}.slabseg", backend="onnxruntime", device="cpu") as segmenter:
        result = segmenter.segment(phantom((7, 18, 20)), probabilities=True)
    np.testing.assert_allclose(result.probabilities, answers[network], atol=1e-5)
    assert segmenter.model.card == "A card."


def test_a_format_1_checkpoint_keeps_its_network_optimiser_and_run(answers):
    checkpoint = Checkpoint.load(FOLDER / "checkpoint-1.npz")
    with torch.no_grad():
        logits = checkpoint.network()(torch.linspace(0, 1, 8 * 16 * 16).reshape(1, 1, 8, 16, 16))
    np.testing.assert_allclose(logits, answers["checkpoint"], atol=1e-5)
    assert checkpoint.run["step"] == 4 and checkpoint.spec.labels == ("body", "=top")
    assert len(checkpoint.optimiser) == 3 * len(list(checkpoint.network().parameters()))


def test_a_batch_folder_of_the_first_form_resumes_with_nothing_redone(tmp_path):
    folder = unpack_batch(tmp_path.resolve())
    masks = folder / "masks"
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in masks.glob("*.slabseg-bright.*")}
    arguments = ["batch", folder / "scans", "--model", folder / "threshold.slabseg", "-o", masks, "--also", "report"]
    assert main(list(map(str, arguments))) == 0
    assert len(before) == 4
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in masks.glob("*.slabseg-bright*")} == before
    for number, row in enumerate(table(masks)):
        assert_mask_of(numbered_scan(number), row, masks)
