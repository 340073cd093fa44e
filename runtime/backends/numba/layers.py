"""The operations between the convolutions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from runtime.backends.numba import kernels
from runtime.backends.numba.workspace import Buffer, Workspace

# A scale and a shift for each channel.
Affine = Callable[[Workspace], np.ndarray]
# Sums of this many voxels are exact enough in float32.
MEASURED_VOXELS = 512


def take_input(space: Workspace, *, source: Buffer, target: Buffer) -> None:
    channels_first = space.flat(source)[: source.channels].reshape(target.channels, -1)
    _fill(space, target, [channels_first.T], rest=0)


def give_output(space: Workspace, *, source: Buffer, target: Buffer) -> None:
    values, output = _by_voxel(space, source), space.flat(target)[: target.channels].reshape(-1, source.channels)
    space.share_out(len(values), lambda _, start, stop: np.copyto(output[start:stop], values[start:stop]))


def join(space: Workspace, *, parts: Sequence[Buffer], rest: float, target: Buffer) -> None:
    """The target's channels beyond those of the `parts` get the value `rest`."""
    _fill(space, target, [_by_voxel(space, part) for part in parts], rest)


def average(space: Workspace, *, source: Buffer, target: Buffer) -> None:
    pooled = space.shaped(target)
    split = [size for old, new in zip(source.size, target.size, strict=True) for size in (new, old // new)]
    tiles = space.shaped(source).reshape(*split, -1)
    space.share_out(len(pooled), lambda _, start, stop: tiles[start:stop].mean((1, 3, 5), out=pooled[start:stop]))


def normalising(*settings: np.ndarray, epsilon: float) -> np.ndarray:
    scale, bias, mean, variance = settings
    gain = scale / np.sqrt(variance + epsilon)
    return np.stack([gain, bias - gain * mean])


def instance_affine(
    space: Workspace, *, source: Buffer, scale: np.ndarray, bias: np.ndarray, epsilon: float
) -> np.ndarray:
    voxels, values, width = math.prod(source.size), space.flat(source), source.width
    counts = np.diff(range(0, voxels, MEASURED_VOXELS), append=voxels)[:, None]
    moments = np.empty(len(counts) * 3 * width, np.float32)
    space.share_out(
        len(counts), lambda _, *part: kernels.measure(values, width, MEASURED_VOXELS * width, moments, *part)
    )
    first, total, squares = moments.reshape(-1, 3, width)[..., : source.channels].astype(float).transpose(1, 0, 2)
    with np.errstate(invalid="ignore"):  # NaN is passed on, and refused where patches are blended.
        mean = (first * counts + total).sum(axis=0) / voxels
        variance = (squares + (first - mean) * (2 * total + (first - mean) * counts)).sum(axis=0) / voxels
        return normalising(scale, bias, mean, variance.clip(min=0), epsilon=epsilon)


def rescale(
    space: Workspace, *, source: Buffer, affine: Affine | None, addend: Buffer | None, slope: float, target: Buffer
) -> None:
    scale, shift = both = np.zeros((2, source.width), np.float32)
    both[:, : source.channels] = affine(space) if affine else [[1], [0]]
    given = space.flat(source), scale, shift, space.flat(addend), float(slope), space.flat(target)
    space.share_out(math.prod(source.size), lambda _, *part: kernels.rescale(*given, *part))


def _by_voxel(space: Workspace, buffer: Buffer) -> np.ndarray:
    return space.flat(buffer).reshape(-1, buffer.width)[:, : buffer.channels]


def _fill(space: Workspace, target: Buffer, parts: Sequence[np.ndarray], rest: float) -> None:
    values, given = space.flat(target).reshape(-1, target.width), sum(part.shape[1] for part in parts)

    def fill(_: int, start: int, stop: int) -> None:
        np.concatenate([part[start:stop] for part in parts], axis=1, out=values[start:stop, :given])
        values[start:stop, given : target.channels] = rest
        values[start:stop, target.channels :] = 0

    space.share_out(len(values), fill)
