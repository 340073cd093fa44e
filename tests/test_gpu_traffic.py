"""The torch backend's rewrites for GPUs: the same output, from half the memory traffic."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from export.convert import to_model_file
from export.untrained import CARD, untrained
from runtime.backends.torch.interpreter import Interpreter
from runtime.model.file import Model, relative_error
from tests.models import DENSE, SENSOR, tiny_model
from tests.traffic import PARTIAL_SUMS, traffic


@pytest.mark.parametrize("config", [DENSE, replace(DENSE, width=9), SENSOR])
def test_the_rewrites_keep_the_output(config):
    model = tiny_model(config)
    graph, slab = model.graph("fp32"), torch.from_numpy(model.reference()[0])[None, None]
    plain, rewritten = (Interpreter(graph, torch.device("cpu"), for_gpu=flag)(slab) for flag in (False, True))
    np.testing.assert_allclose(rewritten, plain, atol=1e-4)


def test_the_paper_size_network_moves_half_as_much_outside_its_convolutions():
    graph = Model.from_bytes(to_model_file(*untrained("dense_unet3d"), CARD)[0]).graph("fp16")
    slab = torch.rand(1, 1, 8, 16, 16, generator=torch.Generator().manual_seed(0))
    (plain, before), (rewritten, after) = (traffic(graph, slab, for_gpu=flag) for flag in (False, True))
    gigabytes = [(moved.total() - moved[PARTIAL_SUMS]) * (512 / 16) ** 2 / 1e9 for moved in (before, after)]
    print("GB for a slab of 8x512x512, without and with the rewrites: {:.2f}, {:.2f}".format(*gigabytes))
    assert gigabytes[1] <= min(gigabytes[0] / 2, 1.45)
    assert after[PARTIAL_SUMS] < 1.1 * before[PARTIAL_SUMS]
    assert relative_error(rewritten.numpy(), plain.numpy()) < 0.01
