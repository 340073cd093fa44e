"""ONNX's operators, as of opset 17, in PyTorch. Keywords are ONNX's attributes, with its defaults.

Integer tensors hold sizes and indices, and stay on the host.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from runtime.backends.torch import windows
from runtime.backends.torch.resize import resize

_TYPES = onnx.TensorProto
_DTYPES = {
    _TYPES.FLOAT: torch.float32,
    _TYPES.FLOAT16: torch.float16,
    _TYPES.DOUBLE: torch.float64,
    _TYPES.INT32: torch.int32,
    _TYPES.INT64: torch.int64,
    _TYPES.BOOL: torch.bool,
}
_PAD_MODES = {b"constant": "constant", b"reflect": "reflect", b"edge": "replicate", b"wrap": "circular"}


def _listed(values: Tensor | Sequence[int] | None, default: Sequence[int] = ()) -> list[int]:
    """Some lists are attributes in one opset and inputs in the next."""
    return values.tolist() if isinstance(values, Tensor) else list(values or default)


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    runs = map(slice, starts.tolist(), ends.tolist(), _listed(steps, [1] * len(starts)))
    for axis, run in zip(_listed(axes, range(len(starts))), runs, strict=True):
        if run.step < 0:  # PyTorch has no views that run backwards.
            x = x.index_select(axis, torch.arange(*run.indices(x.shape[axis]), device=x.device))
        else:
            x = x[(*[slice(None)] * (axis % x.ndim), run)]
    return x


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> tuple[Tensor, ...]:
    return tuple(x.split(_listed(split) or math.ceil(x.shape[axis] / num_outputs), axis))


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    listed = _listed(axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(listed)) for axis in listed), x)


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(shape.tolist())])


def _pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Any = None, *, mode: bytes = b"constant"
) -> Tensor:
    sizes, last_first = pads.tolist(), [0] * (2 * x.ndim)
    for position, axis in enumerate(_listed(axes, range(x.ndim))):
        start = 2 * (x.ndim - 1 - axis % x.ndim)
        last_first[start : start + 2] = sizes[position :: len(sizes) // 2]
    if not any(last_first[-4:]):  # The modes that copy values take the spatial axes alone.
        del last_first[-4:]
    return functional.pad(x, last_first, _PAD_MODES[mode], None if value is None else value.item())


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    picked = [x.select(axis, index) for index in indices.flatten().tolist()]
    return torch.stack(picked, axis % x.ndim).unflatten(axis, indices.shape) if indices.ndim else picked[0]


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x.clamp(-math.inf if low is None else low.item(), None if high is None else high.item())


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        listed = _listed(axes, () if noop_with_empty_axes else range(x.ndim))
        return reduce(x, listed, bool(keepdims)) if listed else x

    return run


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5, **_: object
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _group_norm(x: Tensor, *affine: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    """Its scale and bias are for each group in opset 18, and for each channel from 21."""
    scale, bias = (part.repeat_interleave(x.shape[1] // len(part)) for part in affine)
    return functional.group_norm(x.contiguous(), num_groups, scale, bias, epsilon)


def _gemm(
    a: Tensor, b: Tensor, c: Any = 0, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    return alpha * (a.T if transA else a) @ (b.T if transB else b) + beta * c


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    if x.is_cuda and len(x) == 1:  # A batch of one is the same, and is not first copied out of channels-last.
        return torch.native_batch_norm(x, scale, bias, None, None, True, 0.0, epsilon)[0]
    return torch.instance_norm(x, scale, bias, None, None, True, 0.0, epsilon, True)


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    by_channel = slope.numel() == 1 or (slope.ndim >= x.ndim - 1 and slope.shape[1 - x.ndim] == slope.numel())
    return functional.prelu(x, slope.flatten().to(x.device)) if by_channel else torch.where(x < 0, x * slope, x)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "AveragePool": windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, *, to, saturate=1: x.to(_DTYPES[to]),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat([windows.channels_last(part) for part in parts], axis),
    "Conv": windows.convolve,
    "ConvTranspose": functools.partial(windows.convolve, transposed=True),
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Elu": functional.elu,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Gelu": lambda x, *, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GroupNormalization": _group_norm,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp_(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": lambda *values: functools.reduce(torch.maximum, values),
    "MaxPool": windows.max_pool,
    "Min": lambda *values: functools.reduce(torch.minimum, values),
    "Mish": functional.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "PRelu": _prelu,
    "Pad": _pad,
    "Pow": lambda x, exponent: x ** (exponent if exponent.ndim else exponent.item()),
    "Reciprocal": torch.reciprocal,
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": resize,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], device="cpu"),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze(_listed(axes, range(x.ndim))),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Unsqueeze": _unsqueeze,
}
