"""Which of a scan's stored axes runs towards which side of the patient."""

from itertools import permutations

import numpy as np


def nearest_axes(affine: np.ndarray) -> list[tuple[int, bool]]:
    """For S, P and L: the array axis that runs most nearly along it, and whether it runs backwards."""
    cosines = (affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))[::-1, ::-1]
    order = max(permutations(range(3)), key=lambda order: np.square(cosines[range(3), order]).sum())
    return [(stored, bool(cosines[world, stored] < 0)) for world, stored in enumerate(order)]


def reorient(volume: np.ndarray, axes: list[tuple[int, bool]]) -> np.ndarray:
    """A view along the axes that `nearest_axes` found."""
    view = volume.transpose([stored for stored, _ in axes])
    return view[tuple(slice(None, None, -1 if flipped else 1) for _, flipped in axes)]
