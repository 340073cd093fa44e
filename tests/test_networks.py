from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.signal import correlate2d
from torch.nn.functional import conv3d

from export.networks import ARCHITECTURES, NetworkConfig, fold_batch_norm
from export.networks.sensor3d import ConvLSTM
from runtime import ModelError
from tests.models import DENSE, SENSOR, random_network


@pytest.mark.parametrize(
    ("arch", "width", "depth", "count"),
    [
        ("unet3d", 32, 16, 22_575_329),
        ("unet3d", 32, 8, 22_051_041),
        ("res_unet3d", 32, 16, 28_145_249),
        ("res_unet3d", 32, 8, 27_128_417),
        ("dense_unet3d", 32, 16, 44_783_873),
        ("dense_unet3d", 32, 8, 43_767_041),
        ("sensor3d", 64, 3, 33_110_849),
    ],
)
def test_parameter_counts_equal_the_papers(arch, width, depth, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in NetworkConfig(arch, width, depth).build().parameters()) == count


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_any_width_and_number_of_classes(arch):
    logits = NetworkConfig(arch, 3, 5, classes=4).build()(torch.rand(2, 1, 5, 16, 32))
    assert logits.shape == (2, 4, 1 if arch == "sensor3d" else 5, 16, 32)


def test_a_dense_block_is_wired_as_published():
    block, x = random_network(replace(DENSE, batch_norm=False)).encoder[1], torch.rand(1, 3, 4, 8, 8)
    first = conv3d(x, block.conv1.weight, block.conv1.bias, padding=1).relu()
    second = conv3d(torch.cat([x, first], 1), block.conv2.weight, block.conv2.bias, padding=1).relu()
    torch.testing.assert_close(block.output(x, block(x)), torch.cat([x, second], 1))


def test_a_2d_network_sees_one_slice():
    network, x = random_network(NetworkConfig("dense_unet2d", 2, 4)), torch.rand(1, 1, 4, 16, 16)
    torch.testing.assert_close(network(x)[:, :, 2:3], network(x[:, :, 2:3]))


def test_the_convlstm_equals_a_step_by_step_computation():
    torch.manual_seed(0)
    lstm, steps = ConvLSTM(2, 3), [torch.randn(1, 2, 5, 6) * 3 for _ in range(4)]
    lstm.input.bias.data.normal_()
    on_input, on_state, bias = (p.detach().numpy() for p in (lstm.input.weight, lstm.recurrent, lstm.input.bias))
    state = cell = np.zeros((3, 5, 6))
    for x, found in zip(steps, lstm(steps), strict=True):
        planes, gates = [*x[0].numpy(), *state], np.empty((12, 5, 6))
        for gate in range(12):
            kernels = [*on_input[gate], *on_state[gate]]
            gates[gate] = bias[gate] + sum(correlate2d(p, k, "same") for p, k in zip(planes, kernels, strict=True))
        admit, emit, _, forget = np.split(np.clip(0.2 * gates + 0.5, 0, 1), 4)
        cell = forget * cell + admit * np.tanh(gates[6:9])
        state = emit * np.tanh(cell)
        np.testing.assert_allclose(found[0].detach(), state, atol=1e-5)


def test_sensor3d_starts_orthogonal_and_glorot():
    lstm = NetworkConfig("sensor3d", 8, 3).build().bidir_2[0]
    recurrent = lstm.recurrent.flatten(1)
    torch.testing.assert_close(recurrent @ recurrent.T, torch.eye(32), atol=1e-5, rtol=0)
    assert lstm.input.weight.abs().max().item() == pytest.approx((6 / (9 * (8 + 32))) ** 0.5, rel=0.02)


@pytest.mark.parametrize(("recurrence", "order_matters"), [("bidirectional", True), ("forward", True), ("none", False)])
def test_only_the_lstms_know_the_order_of_slices(recurrence, order_matters):
    network, x = random_network(replace(SENSOR, recurrence=recurrence)), torch.rand(1, 1, 3, 8, 8)
    assert torch.allclose(network(x), network(x.flip(2)), atol=1e-5) != order_matters


@pytest.mark.parametrize("config", [DENSE, SENSOR])
def test_folding_batch_norm_changes_nothing(config):
    network, x = random_network(config), torch.rand(1, 1, 8, 16, 16)
    before = network(x)
    fold_batch_norm(network)
    torch.testing.assert_close(network(x), before, atol=1e-5, rtol=1e-4)
    assert network.state_dict().keys() == replace(config, batch_norm=False).build().state_dict().keys()


@pytest.mark.parametrize("config", [DENSE, SENSOR, replace(SENSOR, depth=5)])
def test_the_halo_covers_the_receptive_field(config):
    network, halo = random_network(config).double(), config.slabs(config.depth).halo
    x = torch.rand(1, 1, config.depth, 16, 2 * halo + 64, dtype=torch.float64, requires_grad=True)
    network(x)[..., halo + 32 : halo + 48].sum().backward()
    reached = x.grad.abs().sum((0, 1, 2, 3)).nonzero()
    assert 32 <= reached.min() < 64 and reached.max() < 2 * halo + 48


def test_an_even_context_is_refused():
    with pytest.raises(ModelError, match="odd"):
        replace(SENSOR, depth=4)
