"""Random changes of appearance, for patches [depth, height, width] with values in [0, 1]."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from train import conditions
from train.fields import away_from, blobs, coarsened, smooth_field, through_curve, white_noise


@dataclass(frozen=True)
class Augmentation:
    """Strengths. Zero turns a change off; each is applied to a random share of the patches."""

    rotation_degrees: float = 0  # about the body's long axis
    tilt_degrees: float = 0  # about the other two
    zoom: float = 0
    elastic_mm: float = 0
    mirror: bool = False  # left to right
    gamma: float = 0
    remap: float = 0  # a random curve through the intensities
    gain: float = 0
    bias_field: float = 0
    noise: float = 0
    coarsen: float = 0  # thick slices: voxels up to 1 + this times as large along one axis
    organ_shift: float = 0  # another contrast phase, or fat
    lesions: float = 0  # the share of patches that get blobs inside the organ
    distractors: float = 0  # the share of patches that get bright blobs in other tissue, as contrast agent gives
    saturate: float = 0  # the share of patches clipped lower than the window clips
    padding: float = 0  # the share of patches with flat grey away from the organ, as resampling tools pad CT with water
    skulls: float = 0  # the share of patches without the organ that become a CT of a head, where the data has none
    strip: float = 0  # the share of patches with all but the organ blanked, as an earlier skull-stripping leaves
    erase: float = 0  # the share of patches with a block of background blanked, as defacing does
    turn: float = 0  # the share of patches flipped front to back or head to foot, or turned about the long axis
    tumble: float = 0  # the share of patches with their axes in any order and direction
    thick_slices: float = 0  # the share of patches with slices 1.5 to 3.5 voxels thick, half of them sagittal
    fatty: float = 0  # the share of patches with the organ near 0 HU, in a soft-tissue window
    unenhanced: float = 0  # the share of patches with contrast agent taken away, in a soft-tissue window
    tumours: float = 0  # the share of patches with a large mass in the organ, in a soft-tissue window
    worn_discs: float = 0  # the share of patches with gas, calcium and hardened bone between vertebrae
    thin_bone: float = 0  # the share of patches with darker marrow
    low_resolution: float = 0  # the share of patches with voxels up to 2.2 times as large along every axis
    dropout: float = 0  # the share of patches that lose signal in places, as echo-planar scans do
    cut_short: float = 0  # the share of patches in which the scan ends early


def change_appearance(image: Tensor, organ: Tensor, strength: Augmentation, random: np.random.Generator) -> Tensor:
    def sometimes(amount: float, share: float) -> bool:
        return amount > 0 and random.random() < share

    def around_zero(amount: float) -> float:
        return random.uniform(-amount, amount)

    shape = tuple(image.shape)
    if sometimes(strength.skulls, strength.skulls) and not organ.any():
        image = _skull(shape, random)
    image = _add_conditions(image, organ, strength, random)
    if sometimes(strength.organ_shift, 0.35):
        image = image + organ * random.uniform(-strength.organ_shift, strength.organ_shift / 3)
    if sometimes(strength.lesions, strength.lesions):
        image = image * (1 + blobs(random, shape, 0.3, 1.2) * organ * random.uniform(-0.7, 0.25))
    if sometimes(strength.distractors, strength.distractors):
        image = image + blobs(random, shape, 1, 1.8) * away_from(organ, 2) * (image > 0.1) * random.uniform(0.15, 0.7)
    image = image.clamp(0, random.uniform(0.4, 0.8) if sometimes(strength.saturate, strength.saturate) else 1)
    if sometimes(strength.remap, 0.5):
        knots = np.array([0, 0.15, 0.35, 0.6, 0.9, 1])
        curve = knots * np.exp(around_zero(2 * strength.remap) + random.normal(0, strength.remap / 2, len(knots)))
        curve[-1] = 1  # What the window saturates stays saturated.
        image = through_curve(image, knots, curve.clip(0, 1))
    if sometimes(strength.gamma, 0.5):
        image = image ** float(np.exp(around_zero(strength.gamma)))
    if sometimes(strength.gain, 0.7):
        image = image * float(np.exp(around_zero(strength.gain)))
    if sometimes(strength.bias_field, 0.5):
        image = image * (smooth_field(random, shape, 40)[0] * random.uniform(0, strength.bias_field)).exp()
    if sometimes(strength.coarsen, 0.2):
        along = np.arange(3) == random.integers(3)
        image = coarsened(image, np.where(along, random.uniform(1, 1 + strength.coarsen), 1))
    if sometimes(strength.thick_slices, strength.thick_slices):
        along = np.arange(3) == random.choice(3, p=(0.4, 0.1, 0.5))
        image = coarsened(image, np.where(along, random.uniform(1.5, 3.5), 1))
    if sometimes(strength.noise, 0.4):
        image = image + white_noise(random, shape) * random.uniform(0, strength.noise)
    if sometimes(strength.dropout, strength.dropout):
        fading = (smooth_field(random, shape, 18)[0] - random.uniform(0.3, 1.2)).clamp(0, 1)
        image = image * (1 - fading * random.uniform(0.3, 0.9))
    if sometimes(strength.low_resolution, strength.low_resolution):
        noisy = (image + white_noise(random, shape) * random.uniform(0, 2 * strength.noise)).abs()
        image = coarsened(noisy, random.uniform(1.1, 1.8) * np.array([random.uniform(1, 1.25), 1, 1]))
    if sometimes(strength.padding, strength.padding):
        fields = [smooth_field(random, shape, 50)[0, :1] for _ in range(shape[0] if random.random() < 0.5 else 1)]
        outside = (torch.cat(fields) > random.uniform(-1.5, 0.8)) * away_from(organ, 8)
        image = image.lerp(torch.tensor(random.uniform(0.1, 0.4)), outside)
    if sometimes(strength.strip, strength.strip):
        image = image * (1 - away_from(organ, int(random.integers(2))))
    if sometimes(strength.erase, strength.erase):
        image = _erase_background(image, organ, random)
    return image.clamp(0, 1)


def _add_conditions(image: Tensor, organ: Tensor, strength: Augmentation, random: np.random.Generator) -> Tensor:
    if strength.unenhanced and random.random() < strength.unenhanced:
        image = conditions.unenhanced(image, random)
    for share, condition in (
        (strength.fatty, conditions.fatty),
        (strength.tumours, conditions.tumour),
        (strength.thin_bone, conditions.thin_bone),
        (strength.worn_discs, conditions.worn_discs),
    ):
        if share and random.random() < share and organ.max() > 0.5:
            image = condition(image, organ, random)
    return image


def _skull(shape: tuple[int, ...], random: np.random.Generator) -> Tensor:
    """Even tissue with a few darker pools, in an oval of bone under a thin scalp."""
    z, y, x = torch.meshgrid(*(torch.arange(size) - size / 2 for size in shape), indexing="ij")
    rows, columns = random.uniform(14, 34) * random.uniform(0.8, 1.1, 2)
    shift, taper = random.uniform(-15, 15, 2), 1 + z * random.uniform(-0.12, 0.12)
    radius = torch.hypot((y - shift[0]) / rows, (x - shift[1]) / columns) * taper
    depth = (1 - radius) * rows + smooth_field(random, shape, 12)[0] * random.uniform(0, 2)
    brain = random.uniform(0.3, 0.5) + 0.03 * smooth_field(random, shape, 5)[0] - 0.17 * blobs(random, shape, 0.8, 2)
    bone, scalp = np.cumsum(random.uniform((1.2, 0), (4, 3)))
    outside = (depth + scalp).clamp(0, 1) * random.uniform(0, 0.5)
    return outside.lerp(torch.tensor(1.0), (depth + bone).clamp(0, 1)).lerp(brain, depth.clamp(0, 1))


def _erase_background(image: Tensor, organ: Tensor, random: np.random.Generator) -> Tensor:
    """Blank the largest of a few random corner blocks that miss the organ."""
    for share in (0.8, 0.7, 0.6, 0.5, 0.4, 0.3):
        lengths = [max(1, round(size * share * random.uniform(0.6, 1.6))) for size in image.shape]
        block = tuple(slice(length) if random.random() < 0.5 else slice(-length, None) for length in lengths)
        if organ[block].max() == 0:
            image[block] = 0
            break
    return image
