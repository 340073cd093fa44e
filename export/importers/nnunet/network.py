"""nnU-Net's plain and residual U-Nets. The modules are named as in its checkpoints, so their weights load directly."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from runtime.errors import ModelError

Sizes = tuple[int, ...]
# A checkpoint holds most tensors under several names.
_REPEATED = re.compile(r"\.all_modules\.|^decoder\.encoder\.|\.num_batches_tracked$")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One entry for each stage, from the finest. `depths` count convolutions or, if `residual`, blocks of two."""

    residual: bool
    features: Sizes
    kernels: tuple[Sizes, ...]
    strides: tuple[Sizes, ...]
    depths: Sizes
    decoder_depths: Sizes
    bias: bool = True
    epsilon: float = 1e-5
    affine: bool = True
    batch_norm: bool = False
    slope: float = 0.01

    def layer(self, name: str) -> Callable[..., nn.Module]:
        """PyTorch's 2D or 3D layer of this name."""
        return getattr(nn, f"{name}{len(self.kernels[0])}d")


class _Unit(nn.Module):
    """Convolution, norm and, if `active`, the nonlinearity."""

    def __init__(
        self, plan: Architecture, widths: Sizes, kernel: Sizes, stride: Sizes | int, *, bias: bool, active: bool = True
    ) -> None:
        super().__init__()
        padding = [(size - 1) // 2 for size in kernel]
        self.conv = plan.layer("Conv")(*widths, kernel, stride, padding, bias=bias)
        norm = plan.layer("BatchNorm" if plan.batch_norm else "InstanceNorm")
        self.norm = norm(widths[1], eps=plan.epsilon, affine=plan.affine)
        self.nonlin = nn.LeakyReLU(plan.slope, inplace=True) if active else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.nonlin(self.norm(self.conv(x)))


class _Block(nn.Module):
    def __init__(self, plan: Architecture, widths: Sizes, kernel: Sizes, stride: Sizes) -> None:
        super().__init__()
        self.conv1 = _Unit(plan, widths, kernel, stride, bias=plan.bias)
        self.conv2 = _Unit(plan, (widths[1], widths[1]), kernel, 1, bias=plan.bias, active=False)
        self.nonlin = nn.LeakyReLU(plan.slope, inplace=True)
        self.skip = nn.Sequential()
        if max(stride) > 1:
            self.skip.append(plan.layer("AvgPool")(stride, stride))
        if widths[0] != widths[1]:
            self.skip.append(_Unit(plan, widths, (1,) * len(kernel), 1, bias=False, active=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.nonlin(self.conv2(self.conv1(x)) + self.skip(x))


def _stack(plan: Architecture, stage: int, *, inputs: int, count: int, strided: bool, blocks: bool) -> nn.Module:
    width, kernel = plan.features[stage], plan.kernels[stage]
    layers = nn.Sequential()
    for number in range(count):
        widths = width if number else inputs, width
        stride = plan.strides[stage] if strided and not number else (1,) * len(kernel)
        layers.append(
            _Block(plan, widths, kernel, stride) if blocks else _Unit(plan, widths, kernel, stride, bias=plan.bias)
        )
    stack = nn.Sequential()
    stack.add_module("blocks" if blocks else "convs", layers)
    return stack


class UNet(nn.Module):
    """`forward` stops before the `head`, a convolution of one voxel."""

    def __init__(self, plan: Architecture, channels: int, classes: int) -> None:
        super().__init__()
        stem: nn.Module = nn.Identity()
        if plan.residual:
            stem = _stack(plan, 0, inputs=channels, count=1, strided=False, blocks=False)
            channels = plan.features[0]
        self.down, self.up, self.lifts, self.heads = (nn.ModuleList() for _ in range(4))
        for stage, inputs in enumerate((channels, *plan.features[:-1])):
            stack = _stack(plan, stage, inputs=inputs, count=plan.depths[stage], strided=True, blocks=plan.residual)
            self.down.append(stack if plan.residual else nn.Sequential(stack))
        for stage, count in zip(reversed(range(len(plan.features) - 1)), plan.decoder_depths, strict=True):
            width, stride = plan.features[stage], plan.strides[stage + 1]
            lift = plan.layer("ConvTranspose")(plan.features[stage + 1], width, stride, stride, bias=plan.bias)
            self.lifts.append(lift)
            self.up.append(_stack(plan, stage, inputs=2 * width, count=count, strided=False, blocks=False))
            self.heads.append(plan.layer("Conv")(width, classes, 1))
        self.stem = stem

    @property
    def head(self) -> nn.Module:
        """The others are for deep supervision, in training."""
        return self.heads[-1]

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for stage in self.down:
            skips.append(x := stage(x))
        skips.pop()
        for lift, stage in zip(self.lifts, self.up, strict=True):
            x = stage(torch.cat([lift(x), skips.pop()], 1))
        return x


CHECKPOINT_NAMES = {
    "encoder.stem.": "stem.",
    "encoder.stages.": "down.",
    "decoder.stages.": "up.",
    "decoder.transpconvs.": "lifts.",
    "decoder.seg_layers.": "heads.",
}


def load_unet(plan: Architecture, weights: Mapping[str, Tensor], *, channels: int, classes: int, trainer: str) -> UNet:
    """Refuses weights that hold anything more, less or other than the plans describe."""
    with torch.device("meta"):  # Takes no memory, whatever size the plans claim.
        network = UNet(plan, channels, classes)
    expected = {name: tensor for name, tensor in network.state_dict().items() if not _REPEATED.search(name)}
    given = {}
    for stored, tensor in weights.items():
        name = stored.removeprefix("module.").removeprefix("_orig_mod.")
        if _REPEATED.search(name):
            continue
        for theirs, ours in CHECKPOINT_NAMES.items():
            name = name.replace(theirs, ours)
        if name not in expected or expected[name].shape != tensor.shape:
            raise ModelError(f"the network of {trainer} is a custom one: its plans do not describe {stored}")
        given[name] = tensor.float()
    if missing := expected.keys() - given.keys():
        raise ModelError(f"the network of {trainer} is a custom one: it lacks {len(missing)} of its plans' tensors")
    network.load_state_dict(given, strict=False, assign=True)
    return network.eval().requires_grad_(False)
