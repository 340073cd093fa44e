"""Random, warped patches of the prepared cases."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import grid_sample

from train.augment import change_appearance
from train.contrasts import random_contrast
from train.fields import smooth_field
from train.prepared import Pool, PreparedCase
from train.recipe import Recipe
from train.shapes import random_object

UNWARPED_SHARE = 0.25


class Patches(torch.utils.data.Dataset[tuple[Tensor, Tensor, Tensor]]):
    """Patch `i` depends on the seed and `i` alone, so a resumed run sees what an unbroken one would.

    A patch is its images [channels, depth, h, w], its class shares [classes, depth, h, w], and a weight
    [1, depth, h, w] that is zero beyond the scan.
    """

    def __init__(self, pools: list[Pool], recipe: Recipe) -> None:
        self.cases, self.recipe = [case for pool in pools for case in pool.cases], recipe
        self.shape = (recipe.depth, *recipe.patch)
        self.chances = np.concatenate([pool.chances(recipe.size_weighting) for pool in pools])
        axes = [torch.arange(size, dtype=torch.float32) - size // 2 for size in self.shape]
        self.offsets = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        recipe, random = self.recipe, np.random.default_rng([self.recipe.seed, index])
        case = self.cases[random.choice(len(self.cases), p=self.chances)]
        points = self._place(case, random)
        stored, channels = self._read(case, points, random), len(recipe.normalisations)
        images, shares = stored[:channels], stored[channels:]
        if recipe.phantom_share and random.random() < recipe.phantom_share:
            images[0], shares[:] = random_object(self.shape, random), 0
        for number, normalisation in enumerate(recipe.normalisations):
            if normalisation.method != "clahe":
                images[number] = change_appearance(images[number], shares.sum(0), recipe.augmentation, random)
        inside = ((points >= -0.5) & (points <= torch.tensor(case.shape) - 0.5)).all(dim=-1)[None]
        if recipe.augmentation.cut_short and random.random() < recipe.augmentation.cut_short:
            _cut_short(images, inside, random)
        return images, shares, inside.float()

    def _read(self, case: PreparedCase, points: Tensor, random: np.random.Generator) -> Tensor:
        """The images, perhaps in a new contrast, and the classes' shares."""
        box = _box_around(points, case.shape)
        channels = torch.from_numpy(np.array(np.load(case.path, mmap_mode="r")[:, *box])).float()
        if case.codes and self.recipe.synthesis and random.random() < self.recipe.synthesis.share:
            codes = np.load(case.codes, mmap_mode="r")
            channels[0] = torch.from_numpy(random_contrast(codes, self.recipe.normalisation, random).take(codes[box]))
        return _sample(channels, points - torch.tensor([side.start for side in box]))

    def _place(self, case: PreparedCase, random: np.random.Generator) -> Tensor:
        """Where in the case, as (z, y, x), each voxel of the patch comes from."""
        recipe, strength = self.recipe, self.recipe.augmentation
        size, patch = np.array(case.shape), np.array(self.shape)
        if case.seeds and random.random() < recipe.foreground_share:
            seeds = case.seeds[random.integers(len(case.seeds))]
            centre = random.choice(seeds) + random.uniform(-0.3, 0.3, 3) * patch
            centre[0] += random.normal(0, 10 / case.mm[0])
        elif recipe.lookalike_share and random.random() < recipe.lookalike_share:
            centre = random.choice(case.lookalikes) + random.uniform(-0.3, 0.3, 3) * patch
        else:
            centre = random.uniform(0, size)
        # A patch may overhang the scan, as slabs do, but should mostly lie within it.
        border = np.minimum(patch * (0.25, 0.42, 0.42), size / 2)
        centre = np.floor(centre.clip(border, size - border)).clip(0, size - 1)

        stride = recipe.slabs.stride(case.mm[0])
        if stride > 1 and strength.zoom:
            stride += int(random.integers(-1, 2))
        matrix = np.diag([stride, 1, -1 if strength.mirror and random.random() < 0.5 else 1]).astype(float)
        if strength.turn and random.random() < strength.turn:
            matrix = _turned(random) @ matrix
        if strength.tumble and random.random() < strength.tumble:
            matrix = random.permutation(np.diag(random.choice((-1, 1), 3))) @ matrix
        if random.random() < UNWARPED_SHARE:
            return self.offsets @ torch.tensor(matrix.T).float() + torch.tensor(centre).float()
        limits = np.array([strength.rotation_degrees, strength.tilt_degrees, strength.tilt_degrees])
        rotation = Rotation.from_rotvec(random.triangular(-1, 0, 1, 3) * limits, degrees=True).as_matrix()
        zoom = np.exp(strength.zoom * (random.triangular(-1, 0, 1) + random.uniform(-0.4, 0.4, 3)))
        # Without tilt, slices stay whole slices: thick ones would blur if they were mixed.
        moves = np.array([strength.tilt_degrees > 0, True, True])
        matrix = (rotation * zoom**moves * case.mm / case.mm[:, None]) @ matrix
        points = self.offsets @ torch.tensor(matrix.T).float() + torch.tensor(centre).float()
        if strength.elastic_mm and random.random() < 0.5:
            field = smooth_field(random, self.shape, 20, channels=3).movedim(0, -1)
            points += field * torch.tensor(random.uniform(0, strength.elastic_mm) * moves / case.mm).float()
        return points


def _turned(random: np.random.Generator) -> np.ndarray:
    """A patient who lies prone, feet first or on one side, against what the header says."""
    prone, feet_first, on_side = (
        np.diag([1, -1, -1]),
        np.diag([-1, 1, -1]),
        np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]),
    )
    return random.choice([prone, feet_first, on_side, on_side.T], p=(0.5, 0.25, 0.125, 0.125))


def _cut_short(image: Tensor, inside: Tensor, random: np.random.Generator) -> None:
    """End the scan within the patch, mostly along the slices. Beyond it the edge repeats, as in the runtime."""
    axis = 1 + int(random.choice(3, p=(0.7, 0.1, 0.2)))
    image, inside = image.movedim(axis, 0), inside.movedim(axis, 0)
    lost = int(len(image) * random.uniform(0, 0.4))
    edge, beyond = (lost, slice(lost)) if random.random() < 0.6 else (-lost - 1, slice(len(image) - lost, None))
    image[beyond], inside[beyond] = image[edge].clone(), False


def _box_around(points: Tensor, shape: tuple[int, ...]) -> tuple[slice, ...]:
    last = np.array(shape) - 1
    flat = points.flatten(0, 2).T.contiguous()
    low = flat.amin(1).floor().int().numpy().clip(0, last)
    high = flat.amax(1).ceil().int().numpy().clip(0, last)
    return tuple(map(slice, low, high + 1))


def _sample(channels: Tensor, points: Tensor) -> Tensor:
    """Interpolate [channels, z, y, x] at the points, repeating its edges."""
    last = np.array(channels.shape[1:]) - 1
    unit = points * torch.from_numpy(2 / np.maximum(last, 1)).float() - 1
    return grid_sample(channels[None], unit.flip(-1)[None], padding_mode="border", align_corners=True)[0]
