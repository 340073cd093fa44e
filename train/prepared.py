"""Training cases on the model's grid, kept on disk so that they need not fit in memory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from export.labelled.dataset import Case, Dataset
from runtime.model.spec import ModelSpec
from runtime.pipeline.view import ModelView

SEEDS_PER_CLASS = 2000


@dataclass(frozen=True)
class PreparedCase:
    """`path` holds float16 [1 + classes, z, y, x]: the image, then each class's share of each voxel.

    `seeds` are random (z, y, x) inside each class that is present, and `lookalikes` ones outside them that are as
    bright, such as other bones. `mm` is the voxel size in that order.
    """

    path: Path
    shape: tuple[int, int, int]
    mm: np.ndarray
    seeds: list[np.ndarray]
    lookalikes: np.ndarray


def prepare(dataset: Dataset, case: Case, spec: ModelSpec, folder: Path) -> PreparedCase:
    scan, mask = dataset.read(case)
    view = ModelView(scan, spec)
    grid = view.grid
    channels = np.empty((1 + len(spec.labels), *grid.shape), np.float16)
    channels[0] = view.whole()
    share = np.empty(grid.shape, np.float32)
    random, seeds = np.random.default_rng(0), []
    for value in range(1, len(channels)):
        view.resample((mask == value).view(np.uint8), share, range(grid.z.size))
        channels[value] = share
        if len(inside := np.argwhere(share > 0.25)):
            seeds.append(random.choice(inside, SEEDS_PER_CLASS))
    organ = channels[1:].any(axis=0)
    bright = np.flatnonzero((channels[0] >= (np.median(channels[0][organ]) if organ.any() else 0)) & ~organ)
    lookalikes = np.transpose(
        np.unravel_index(random.choice(bright if bright.size else 1, SEEDS_PER_CLASS), grid.shape)
    )
    path = folder / f"{case.name}.npy"
    np.save(path, channels)
    return PreparedCase(path, grid.shape, np.array([axis.mm for axis in grid]), seeds, lookalikes)
