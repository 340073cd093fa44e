"""Training cases on the model's grid, kept on disk so that they need not fit in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.model.spec import ModelSpec
from runtime.pipeline.view import ModelView
from runtime.scan import Scan

SEEDS_PER_CLASS = 2000


@dataclass(frozen=True)
class PreparedCase:
    """`path` holds float16 [channels + classes, z, y, x]: the images, then each class's share of each voxel.

    `seeds` are random (z, y, x) inside each class that is present, and `lookalikes` ones outside them that are as
    bright, such as other bones. `mm` is the voxel size in that order. `codes` is a file for painting new contrasts.
    """

    path: Path
    shape: tuple[int, int, int]
    mm: np.ndarray
    seeds: list[np.ndarray]
    lookalikes: np.ndarray
    codes: Path | None = None


@dataclass(frozen=True)
class Pool:
    """Cases that together give this share of the patches."""

    cases: list[PreparedCase]
    share: float

    def chances(self, size_weighting: float) -> np.ndarray:
        """Long scans hold more to learn from, but must not drown the short ones."""
        weights = np.array([np.prod(case.shape * case.mm) for case in self.cases]) ** size_weighting
        return self.share * weights / weights.sum()


def prepare(scan: Scan, mask: np.ndarray, spec: ModelSpec, path: Path, others: Sequence[Scan] = ()) -> PreparedCase:
    view = ModelView(scan, spec, others=others)
    grid = view.grid
    stored = np.empty((len(spec.inputs) + len(spec.labels), *grid.shape), np.float16)
    images, shares = np.split(stored, [len(spec.inputs)])
    images[:] = view.whole()
    share = np.empty(grid.shape, np.float32)
    random, seeds = np.random.default_rng(0), []
    for number in range(len(shares)):
        view.resample((mask == number + 1).view(np.uint8), share, range(grid.z.size))
        shares[number] = share
        if len(inside := np.argwhere(share > 0.25)):
            seeds.append(random.choice(inside, SEEDS_PER_CLASS))
    np.save(path, stored)
    lookalikes = _lookalikes(images[0], shares.max(axis=0) > 0, random)
    return PreparedCase(path, grid.shape, np.array([axis.mm for axis in grid]), seeds, lookalikes)


def _lookalikes(image: np.ndarray, organ: np.ndarray, random: np.random.Generator) -> np.ndarray:
    level = np.median(image[organ]) if organ.any() else image.mean(dtype=np.float32)
    bright = np.flatnonzero((image >= level) & ~organ)
    picked = random.choice(bright if bright.size else 1, SEEDS_PER_CLASS)
    return np.transpose(np.unravel_index(picked, image.shape))
