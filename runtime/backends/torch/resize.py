"""ONNX's Resize, one axis at a time. PyTorch's own covers only some of its ways to place samples."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from runtime.errors import BackendError

# Where output sample `i` of `new` lies among the `old` ones.
_POSITIONS: dict[bytes, Callable[..., Tensor]] = {
    b"asymmetric": lambda i, old, new, scale: i / scale,
    b"half_pixel": lambda i, old, new, scale: (i + 0.5) / scale - 0.5,
    b"pytorch_half_pixel": lambda i, old, new, scale: ((i + 0.5) / scale - 0.5) * (new > 1),
    b"align_corners": lambda i, old, new, scale: i * (old - 1) / max(new - 1, 1),
}
_ROUNDINGS: dict[bytes, Callable[[Tensor], Tensor]] = {
    b"floor": torch.floor,
    b"ceil": torch.ceil,
    b"round_prefer_floor": lambda position: (position - 0.5).ceil(),
    b"round_prefer_ceil": lambda position: (position + 0.5).floor(),
}


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: bytes = b"nearest",
    coordinate_transformation_mode: bytes = b"half_pixel",
    nearest_mode: bytes = b"round_prefer_floor",
    axes: list[int] | None = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: bytes = b"stretch",
    **_for_cubic_and_cropping: object,
) -> Tensor:
    place = _POSITIONS.get(coordinate_transformation_mode)
    if mode == b"cubic" or not place or antialias or keep_aspect_ratio_policy != b"stretch":
        raise BackendError("the torch backend resizes only by the nearest sample or linearly, with no other filter")
    by_size = sizes is not None and sizes.numel() > 0
    wanted = sizes if by_size else scales
    assert wanted is not None
    for axis, value in zip(axes or range(x.ndim), wanted.tolist(), strict=True):
        old = x.shape[axis]
        new, scale = (value, value / old) if by_size else (math.floor(old * value), value)
        if scale == 1:
            continue
        position = place(torch.arange(new, dtype=torch.float32, device=x.device), old, new, scale).clamp(0, old - 1)
        if mode == b"nearest":
            x = x.index_select(axis, _ROUNDINGS[nearest_mode](position).long())
        else:
            share = position.frac().to(x.dtype).view(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
            x = x.index_select(axis, position.long()).lerp_(x.index_select(axis, position.ceil().long()), share)
    return x
