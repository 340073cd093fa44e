"""Patches that hold no anatomy: test objects, phase maps and noise."""

import numpy as np
import torch
from torch import Tensor

from train.fields import blobs, distance_from, smooth_field, white_noise


def random_object(shape: tuple[int, ...], random: np.random.Generator) -> Tensor:
    """A ball, rod or block of about an organ's size, which may have a wall, with values in [0, 1]."""
    centre = random.uniform(0, shape)
    radii = random.uniform(20, 55) * random.uniform(0.75, 1.25, 3)
    if random.random() < 0.4:
        radii[random.permutation(3)[: random.integers(1, 3)]] *= 10
    depth = (1 - distance_from(centre, radii, shape)) * float(radii.min())
    depth += smooth_field(random, shape, 25)[0] * random.uniform(0, 2)
    image = white_noise(random, shape).abs() * random.choice([0, 0.02, 0.5], p=(0.5, 0.35, 0.15))
    if random.random() < 0.3:
        gap, wall = np.cumsum(random.uniform(1, 4, 2))
        image = image + ((depth + wall).clamp(0, 1) - (depth + gap).clamp(0, 1)) * random.uniform(0.2, 1)
    return image.lerp(_filling(shape, random), depth.clamp(0, 1)).clamp(0, 1)


def _filling(shape: tuple[int, ...], random: np.random.Generator) -> Tensor:
    shading = smooth_field(random, shape, random.uniform(25, 60))[0]
    kind = random.choice(["even", "inserts", "phase", "noise"], p=(0.5, 0.2, 0.15, 0.15))
    if kind == "phase":
        return torch.remainder(shading * random.uniform(0.1, 0.8) + random.random(), 1)
    even = random.uniform(0.3, 1) * (shading * random.uniform(0, 0.5)).exp()
    if kind == "inserts":
        return even.lerp(torch.tensor(random.random()), blobs(random, shape, 0, 1.5))
    if kind == "noise":
        return even + smooth_field(random, shape, random.uniform(1, 4))[0] * random.uniform(0.03, 0.3)
    return even
