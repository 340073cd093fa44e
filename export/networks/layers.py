"""The convolution that both architectures are made of."""

import torch
from torch import Tensor, nn


class Conv(nn.Module):
    """A zero-padded convolution with optional batch norm, which `fold` merges into its weights."""

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, ...], batch_norm: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, *kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        norm = nn.BatchNorm3d if len(kernel) == 3 else nn.BatchNorm2d
        self.norm: nn.Module = norm(outputs) if batch_norm else nn.Identity()
        nn.init.xavier_uniform_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(convolve(x, self.weight, self.bias))

    @torch.no_grad()
    def fold(self) -> None:
        norm = self.norm
        if isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d):
            assert norm.running_var is not None and norm.running_mean is not None
            gain = norm.weight / torch.sqrt(norm.running_var + norm.eps)
            self.weight.mul_(gain.view(-1, *[1] * (self.weight.ndim - 1)))
            self.bias.copy_((self.bias - norm.running_mean) * gain + norm.bias)
            self.norm = nn.Identity()


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve in 2D or 3D, keeping the size."""
    padding = [size // 2 for size in weight.shape[2:]]
    if weight.ndim == 4:
        return nn.functional.conv2d(x, weight, bias, padding=padding)
    if x.shape[2] == 2 and x.device.type == "cpu" and torch.is_autocast_enabled("cpu"):
        # torch 2.13 now and then returns garbage bf16 weight gradients at this depth.
        with torch.autocast("cpu", enabled=False):
            return nn.functional.conv3d(x.float(), weight, bias, padding=padding).to(x.dtype)
    return nn.functional.conv3d(x, weight, bias, padding=padding)
