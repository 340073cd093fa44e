"""Muon's steps, on processors with and without bf16, and on kernels of very different sizes."""

from dataclasses import replace

import pytest
import torch
from torch.profiler import profile

from train import optimiser
from train.recipe import Recipe, read_settings

RECIPE = replace(Recipe.from_settings(read_settings("brain")), width=2, batch_norm=False, relative_steps=False)


def change_of_a_kernel(recipe, scale=1):
    torch.manual_seed(0)
    network = recipe.network(1).build().to(memory_format=torch.channels_last_3d)
    kernel = network.encoder[2].conv1.weight
    before = kernel.data.mul_(scale).clone()
    for parameter in network.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimiser.Optimiser(network, recipe).step(optimiser.WARM_UP_STEPS, 0)
    return kernel.detach() - before


def test_without_bf16_it_takes_the_same_step_in_float32(monkeypatch):
    changes, types = [], []
    for is_native in (True, False):
        monkeypatch.setattr(optimiser, "has_bf16", lambda _, answer=is_native: answer)
        with profile(record_shapes=True) as recorded:
            changes.append(change_of_a_kernel(RECIPE))
        types.append({event.input_dtypes[0] for event in recorded.events() if event.name == "aten::addmm"})
    assert types == [{"c10::BFloat16"}, {"float"}]
    assert (changes[0] - changes[1]).norm() < 0.1 * changes[0].norm()


@pytest.mark.parametrize(
    ("relative_steps", "batch_norm", "ratio"), [(False, False, 1), (True, False, 10), (True, True, 1)]
)
def test_relative_steps_follow_the_size_of_a_kernel_whose_norm_is_folded(relative_steps, batch_norm, ratio):
    recipe = replace(RECIPE, relative_steps=relative_steps, batch_norm=batch_norm)
    large, small = (change_of_a_kernel(recipe, scale).norm() for scale in (1, 0.1))
    assert large / small == pytest.approx(ratio, rel=0.05)
