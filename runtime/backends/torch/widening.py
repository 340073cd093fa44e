"""Convolutions that compute several neighbouring voxels at once, as further output channels.

Hopper's tensor cores wait for their inputs unless a convolution has many outputs. With channels last, `n` voxels of
`c` channels lie in memory like one voxel of `n * c`, so a wider kernel with a stride of `n` gives the same tensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runtime.backends.steps import Step
from runtime.backends.torch.windows import channels_last, convolve

WIDE_OUTPUTS = 64
MOST_VOXELS = 4


def widened(step: Step, constants: dict[str, Tensor]) -> Step:
    """It adds to `constants`."""
    if step.operator != "Conv":
        return step
    source, weight_name, bias_name, addend = [*step.inputs, "", ""][:4]
    weight, settings = constants.get(weight_name), step.attributes
    is_plain = settings.keys() <= {"pads", "strides", "relu"} and settings.get("strides", [0])[-1] == 1
    if weight is None or not is_plain or weight.shape[-1] != 3 or (bias_name and bias_name not in constants):
        return step
    pads, voxels = settings.get("pads", [0]), min(WIDE_OUTPUTS // len(weight), MOST_VOXELS)
    if voxels < 2 or not pads[-1] == pads[len(pads) // 2 - 1] == 1:
        return step
    shifted = [functional.pad(weight, (shift, voxels - 1 - shift)) for shift in range(voxels)]
    constants[wide_weight := f"{weight_name} widened"] = torch.cat(shifted)
    if wide_bias := bias_name and f"{bias_name} widened {voxels}":
        constants[wide_bias] = constants[bias_name].repeat(voxels)
    return Step("WideConv", [source, weight_name, bias_name, addend, wide_weight, wide_bias], step.outputs, settings)


def convolve_widely(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    addend: Tensor | None,
    wide_weight: Tensor,
    wide_bias: Tensor | None,
    **settings: Any,
) -> Tensor:
    voxels = len(wide_weight) // len(weight)
    if x.shape[-1] % voxels or (
        addend is not None and (addend.shape[1], addend.shape[-1]) != (len(weight), x.shape[-1])
    ):
        return convolve(x, weight, bias, addend, **settings)
    addend = None if addend is None else _regrouped(addend, len(wide_weight))
    settings["strides"] = [*settings["strides"][:-1], voxels]
    return _regrouped(convolve(x, wide_weight, wide_bias, addend, **settings), len(weight))


def _regrouped(x: Tensor, channels: int) -> Tensor:
    return channels_last(x).movedim(1, -1).flatten(-2).unflatten(-1, (-1, channels)).movedim(-1, 1)
