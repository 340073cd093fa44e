"""Random fields and neighbourhoods, which the augmentations are built from. Sizes are in voxels."""

import numpy as np
import torch
from scipy.ndimage import maximum_filter
from torch import Tensor
from torch.nn.functional import interpolate


def smooth_field(random: np.random.Generator, shape: tuple[int, ...], cell: float, channels: int = 1) -> Tensor:
    """Gaussian noise [channels, *shape] that varies over about `cell` voxels."""
    coarse = random.standard_normal((1, channels, *(1 + round(size / cell) for size in shape)), np.float32)
    return interpolate(torch.from_numpy(coarse), shape, mode="trilinear", align_corners=True)[0]


def white_noise(random: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(random.standard_normal(shape, np.float32))


def blobs(random: np.random.Generator, shape: tuple[int, ...], lowest: float, highest: float) -> Tensor:
    """Ones where a smooth field passes a level between these two deviations."""
    field = smooth_field(random, shape, random.uniform(6, 20))[0]
    return (field - random.uniform(lowest, highest)).mul(8).clamp(0, 1)


def grown(mask: Tensor, voxels: int | tuple[int, int, int]) -> Tensor:
    return torch.from_numpy(maximum_filter(mask.numpy(), 2 * np.broadcast_to(voxels, 3) + 1))


def away_from(organ: Tensor, voxels: int) -> Tensor:
    return 1 - grown(organ, voxels)


def distance_from(centre: np.ndarray, radii: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """Zero at the centre of an ellipsoid, and one on its surface."""
    z, y, x = (
        (torch.arange(size) - float(at)) / float(radius) for size, at, radius in zip(shape, centre, radii, strict=True)
    )
    return (z[:, None, None] ** 2 + y[:, None] ** 2 + x**2).sqrt()


def through_curve(image: Tensor, knots: np.ndarray, values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.interp(image.numpy(), knots, values).astype(np.float32))


def coarsened(image: Tensor, factors: np.ndarray) -> Tensor:
    """As if scanned with voxels that are `factors` times as large, and then resampled."""
    coarse = [max(1, round(size / factor)) for size, factor in zip(image.shape, factors, strict=True)]
    return interpolate(interpolate(image[None, None], coarse, mode="area"), image.shape, mode="trilinear")[0, 0]
