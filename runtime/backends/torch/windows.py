"""ONNX's convolutions and pooling in PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from runtime.errors import BackendError

Sizes = Sequence[int]
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=_LAYOUTS[x.ndim]) if x.ndim in _LAYOUTS else x


def _margins(x: Tensor, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: bytes) -> list[Sizes]:
    """The padding before, and after, each spatial axis."""
    if not auto_pad.startswith(b"SAME"):
        pads = pads or [0] * 2 * len(kernel)
        return [pads[: len(kernel)], pads[len(kernel) :]]
    totals = [
        max(0, (math.ceil(size / stride) - 1) * stride + (taps - 1) * dilation + 1 - size)
        for size, taps, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    halves: list[Sizes] = [[total // 2 for total in totals], [total - total // 2 for total in totals]]
    return halves if auto_pad == b"SAME_UPPER" else halves[::-1]


def _padded(x: Tensor, before: Sizes, after: Sizes, value: float = 0) -> Tensor:
    last_first = [size for pair in zip(before[::-1], after[::-1], strict=True) for size in pair]
    return functional.pad(x, last_first, value=value) if any(last_first) else x


def _output_shape(x: Tensor, weight: Tensor, strides: Sizes, padding: Sizes, dilations: Sizes) -> tuple[int, ...]:
    axes = zip(x.shape[2:], weight.shape[2:], strides, padding, dilations, strict=True)
    sizes = [(size + 2 * pad - (taps - 1) * dilation - 1) // stride + 1 for size, taps, stride, pad, dilation in axes]
    return len(x), len(weight), *sizes


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    pads: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    group: int = 1,
    auto_pad: bytes = b"NOTSET",
    output_padding: Sizes = (),
    kernel_shape: Sizes = (),
    transposed: bool = False,
    relu: bool = False,
) -> Tensor:
    """`addend` and `relu` are the operators that follow, where they were fused into this one."""
    ones, zeros = [1] * (x.ndim - 2), [0] * (x.ndim - 2)
    strides, dilations = strides or ones, dilations or ones
    if transposed and auto_pad.startswith(b"SAME"):
        raise BackendError("the torch backend needs a transposed convolution's padding in numbers")
    before, after = _margins(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = before if before == after else zeros
    if before != after and not transposed:
        x = _padded(x, before, after)
    x = channels_last(x)
    # cuDNN's fused kernels want channels in multiples of 8, as tensor cores do, and do not broadcast.
    fusable = relu and x.is_cuda and x.dtype == torch.float16 and not any(size % 8 for size in weight.shape[:2])
    if fusable and (addend is None or addend.shape == _output_shape(x, weight, strides, padding, dilations)):
        if addend is None:
            return torch.cudnn_convolution_relu(x, weight, bias, strides, padding, dilations, group)
        addend = channels_last(addend)
        return torch.cudnn_convolution_add_relu(x, weight, addend, 1, bias, strides, padding, dilations, group)
    geometry = (strides, padding, dilations, transposed, output_padding or zeros, group)
    # Only this form takes TF32 as an argument. The public one reads it from a setting that belongs to the host.
    cudnn = torch.backends.cudnn
    y = torch._convolution(x, weight, bias, *geometry, cudnn.benchmark, cudnn.deterministic, True, allow_tf32=False)
    if before != after and transposed:
        y = _padded(y, [-size for size in before], [-size for size in after])
    if addend is not None:
        y = y.add_(addend) if addend.shape == y.shape else y + addend
    return y.relu_() if relu else y


def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
    auto_pad: bytes = b"NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Tensor:
    ones = [1] * len(kernel_shape)
    strides, dilations = strides or ones, dilations or ones
    before, after = _margins(x, kernel_shape, strides, dilations, pads, auto_pad)
    if before != after:
        x, before = _padded(x, before, after, -math.inf), [0] * len(ones)
    pool = getattr(functional, f"max_pool{len(ones)}d")
    return pool(x, kernel_shape, strides, before, dilations, bool(ceil_mode))


def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
    auto_pad: bytes = b"NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    ones = [1] * len(kernel_shape)
    before, after = _margins(x, kernel_shape, strides or ones, ones, pads, auto_pad)
    if before != after or max(dilations or ones) > 1:
        raise BackendError("the torch backend averages only over undilated windows, padded alike on both sides")
    pool = getattr(functional, f"avg_pool{len(ones)}d")
    wide = x.float() if x.is_cpu else x  # The CPU has no FP16 kernel for it.
    return pool(wide, kernel_shape, strides or ones, before, bool(ceil_mode), bool(count_include_pad)).to(x.dtype)
