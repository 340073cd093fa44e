"""Random, warped patches of the prepared cases."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import grid_sample

from train.augment import change_appearance, smooth_field
from train.prepared import PreparedCase
from train.recipe import Recipe

UNWARPED_SHARE = 0.25


class Patches(torch.utils.data.Dataset[tuple[Tensor, Tensor, Tensor]]):
    """Patch `i` depends on the seed and `i` alone, so a resumed run sees what an unbroken one would.

    A patch is its image [1, depth, h, w], its class shares [classes, depth, h, w], and a weight
    [1, depth, h, w] that is zero beyond the scan.
    """

    def __init__(self, cases: list[PreparedCase], recipe: Recipe) -> None:
        self.cases, self.recipe = cases, recipe
        self.shape = (recipe.depth, *recipe.patch)
        # Long scans hold more to learn from, but must not drown the short ones.
        weights = np.sqrt([np.prod(case.shape * case.mm) for case in cases])
        self.chances = weights / weights.sum()
        axes = [torch.arange(size, dtype=torch.float32) - size // 2 for size in self.shape]
        self.offsets = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        random = np.random.default_rng([self.recipe.seed, index])
        case = self.cases[random.choice(len(self.cases), p=self.chances)]
        points = self._place(case, random)
        channels = _sample(np.load(case.path, mmap_mode="r"), points)
        image, shares = channels[0], channels[1:]
        if self.recipe.normalisation.method != "clahe":
            image = change_appearance(image, shares.sum(0), self.recipe.augmentation, random)
        inside = ((points >= -0.5) & (points <= torch.tensor(case.shape) - 0.5)).all(dim=-1)
        return image[None], shares, inside[None].float()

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


def _sample(channels: np.ndarray, points: Tensor) -> Tensor:
    """Interpolate [channels, z, y, x] at the points, repeating its edges and reading only their box."""
    last = np.array(channels.shape[1:]) - 1
    flat = points.flatten(0, 2).T.contiguous()
    low = flat.amin(1).floor().int().numpy().clip(0, last)
    high = flat.amax(1).ceil().int().numpy().clip(0, last)
    box = torch.from_numpy(np.array(channels[:, *map(slice, low, high + 1)])).float()
    unit = (points - torch.from_numpy(low)) * torch.from_numpy(2 / np.maximum(high - low, 1)).float() - 1
    return grid_sample(box[None], unit.flip(-1)[None], padding_mode="border", align_corners=True)[0]
