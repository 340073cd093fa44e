"""Diseases and contrast phases that few training scans show, painted into CT patches with values in [0, 1]."""

import numpy as np
import torch
from torch import Tensor

from train.fields import away_from, blobs, distance_from, grown, smooth_field, through_curve

# Where -40 to 160 HU is the window.
WATER, MUSCLE = 0.2, 0.45


def fatty(image: Tensor, organ: Tensor, random: np.random.Generator) -> Tensor:
    """The organ falls to between -20 and 50 HU, a little unevenly. Its vessels stay brighter than it."""
    level = random.uniform(WATER - 0.1, MUSCLE) + 0.03 * smooth_field(random, image.shape, 25)[0]
    usual = (image * organ).sum() / organ.sum()
    detail = image - usual
    changed = level + detail.clamp(min=0) * random.uniform(0.6, 1.6) + detail.clamp(max=0) * random.uniform(0.2, 0.8)
    return image.lerp(changed.clamp(0, 1), organ)


def unenhanced(image: Tensor, random: np.random.Generator) -> Tensor:
    """Enhanced tissue falls back to little more than muscle. What saturates, mostly bone, stays."""
    brightest = MUSCLE + random.uniform(0.04, 0.25)
    return through_curve(image, np.array([0, MUSCLE, 0.95, 1]), np.array([0, MUSCLE - 0.02, brightest, 1]))


def tumour(image: Tensor, organ: Tensor, random: np.random.Generator) -> Tensor:
    """One large, mottled mass with a darker core, which may reach the organ's edge."""
    inside = (organ > 0.5).nonzero().numpy()
    radii = random.uniform(6, 26) * random.uniform(0.75, 1.25, 3) * (0.33, 1, 1)
    distance = distance_from(random.choice(inside), radii, image.shape) + 0.12 * smooth_field(random, image.shape, 8)[0]
    mottle = smooth_field(random, image.shape, random.uniform(2, 6))[0] * random.uniform(0.01, 0.12)
    core = (random.uniform(0, 0.9) - distance).mul(4).clamp(0, 1)
    mass = (random.uniform(WATER + 0.05, 0.75) + mottle).lerp(torch.tensor(WATER + 0.08), core)
    return image.lerp(mass + 0.15 * (image - image.mean()), (1 - distance).mul(8).clamp(0, 1) * organ)


def worn_discs(image: Tensor, organ: Tensor, random: np.random.Generator) -> Tensor:
    """Some gaps between the label's pieces, along the body, hold gas or calcium, and the bone beside them hardens."""
    closed = 1 - grown(1 - grown(organ, (4, 0, 0)), (4, 0, 0))
    discs = (closed - organ).clamp(min=0)
    worn = blobs(random, image.shape, -1, 0.3)
    image = image + grown(discs, (2, 0, 0)) * organ * worn * random.uniform(0, 0.5)
    image = image + discs * worn * random.uniform(-0.05, 0.25)
    gas = (smooth_field(random, image.shape, 6)[0] - random.uniform(0.3, 2)).mul(4).clamp(0, 1)
    return image * (1 - discs * worn * gas)


def thin_bone(image: Tensor, organ: Tensor, random: np.random.Generator) -> Tensor:
    """The marrow darkens, and the shell around it does not."""
    marrow = away_from(1 - organ, 1)
    return image * (1 - marrow * random.uniform(0, 0.45))
