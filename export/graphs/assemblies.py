"""Cutting and joining stored tensors on paper: each function returns an `Assembly`, and touches no value."""

from collections.abc import Sequence
from itertools import accumulate

from runtime.model.weights import Assembly, Piece


def whole(name: str, shape: Sequence[int]) -> Assembly:
    origin = (0,) * len(shape)
    return Assembly(tuple(shape), (Piece(name, origin, origin, tuple(shape)),))


def cut(tensor: Assembly, axis: int, start: int, stop: int | None = None) -> Assembly:
    """`tensor[start:stop]` along an axis. A negative start pads with zeros."""
    stop = tensor.shape[axis] if stop is None else stop
    pieces = []
    for source, first, target, size in tensor.pieces:
        low, high = max(start, target[axis]), min(stop, target[axis] + size[axis])
        if low < high:
            moved = _with(first, axis, first[axis] + low - target[axis])
            pieces.append(Piece(source, moved, _with(target, axis, low - start), _with(size, axis, high - low)))
    return Assembly(_with(tensor.shape, axis, stop - start), tuple(pieces))


def add(tensors: Sequence[Assembly]) -> Assembly:
    return Assembly(tensors[0].shape, tuple(piece for tensor in tensors for piece in tensor.pieces))


def join(tensors: Sequence[Assembly], axis: int) -> Assembly:
    *offsets, total = accumulate((tensor.shape[axis] for tensor in tensors), initial=0)
    return add([cut(tensor, axis, -offset, total - offset) for tensor, offset in zip(tensors, offsets, strict=True)])


def diagonal(kernels: Sequence[Assembly]) -> Assembly:
    """Equally sized convolutions as one, each reading and writing channels of its own."""
    inputs = kernels[0].shape[1]
    return join([cut(kernel, 1, -i * inputs, (len(kernels) - i) * inputs) for i, kernel in enumerate(kernels)], axis=0)


def _with(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
