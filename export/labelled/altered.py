"""Altered copies of a labelled scan: ones that users rightly bring, and ones that went wrong on the way."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.ndimage import find_objects, uniform_filter, uniform_filter1d

from runtime.scan import Scan
from runtime.scan.axes import nearest_axes, reorient

# The mangled copies whose left and right are swapped.
MIRRORING = ("mirrored", "turned 180 degrees", "feet first")
# As in diffusion and functional scans.
COARSE_MRI_MM = 3.5


class Copy(NamedTuple):
    name: str
    scan: Scan
    truth: np.ndarray


class _Upright:
    """A case as float32, with its axes towards (S, P, L)."""

    def __init__(self, scan: Scan, truth: np.ndarray) -> None:
        axes = nearest_axes(scan.affine)
        self.voxels, self.truth = reorient(scan.voxels, axes).astype(np.float32), reorient(truth, axes)
        self.mm = np.array([scan.spacing[2 - stored] for stored, _ in axes])
        self.air, self.organ = np.nanmin(self.voxels), np.nanmedian(self.voxels[self.truth > 0])
        span = find_objects((self.truth > 0).view(np.uint8))[0][0]
        self.length, self.middle = span.stop - span.start, (span.start + span.stop) // 2

    def copy(
        self, name: str, voxels: np.ndarray | None = None, truth: np.ndarray | None = None, mm: np.ndarray | None = None
    ) -> Copy:
        affine = np.diag([*(self.mm if mm is None else mm)[::-1], 1])
        scan = Scan(self.voxels if voxels is None else voxels, affine)
        return Copy(name, scan, np.ascontiguousarray(self.truth if truth is None else truth))

    def part(self, name: str, *index: slice) -> Copy:
        return self.copy(name, self.voxels[index], self.truth[index])

    def noisy(self, name: str, share: float) -> Copy:
        noise = np.random.default_rng(0).standard_normal(self.voxels.shape, np.float32)
        return self.copy(name, self.voxels + noise * np.float32(share * np.nanstd(self.voxels[self.truth > 0])))

    def blanked(self, name: str, start: int, count: int) -> Copy:
        voxels = self.voxels.copy()
        voxels[start : start + count] = self.air
        return self.copy(name, voxels)

    def beside(self, name: str, thing: np.ndarray, its_truth: np.ndarray | None = None) -> Copy:
        its_truth = np.zeros(thing.shape, self.truth.dtype) if its_truth is None else its_truth
        return self.copy(name, np.dstack([self.voxels, thing]), np.dstack([self.truth, its_truth]))


def ordinary_copies(scan: Scan, truth: np.ndarray, *, is_ct: bool) -> Iterator[Copy]:
    """What must not be refused. `truth` must hold a label."""
    case = _Upright(scan, truth)
    yield case.copy("small patient", mm=0.8 * case.mm)
    yield case.copy("large patient", mm=1.2 * case.mm)
    yield case.part("lower half", slice(case.middle + 1))
    yield case.part("upper half", slice(case.middle, None))
    yield case.noisy("noisy", 0.5)
    if (step := round(5 / case.mm[0])) > 1 and case.length > 8 * step:
        thick = uniform_filter1d(case.voxels, step, axis=0)[::step]
        yield case.copy("thick slices", thick, case.truth[::step], case.mm * (step, 1, 1))
    steps = np.maximum(np.rint(COARSE_MRI_MM / case.mm), 1).astype(int)
    if not is_ct and steps.max() > 1 and case.length > 16 * steps[0]:
        every = tuple(slice(None, None, step) for step in steps)
        coarse = uniform_filter(case.noisy("", 1).scan.voxels, steps)[every]
        yield case.copy("coarse voxels", coarse, case.truth[every], case.mm * steps)


def mangled_copies(scan: Scan, truth: np.ndarray, *, is_ct: bool) -> Iterator[Copy]:
    """What must come out right, empty or refused. `truth` must hold a label."""
    case = _Upright(scan, truth)
    flips: dict[str, int | tuple[int, int]] = {
        "upside down": 0,
        "front to back": 1,
        "mirrored": 2,
        "turned 180 degrees": (1, 2),
        "feet first": (0, 2),
    }
    for name, axes in flips.items():
        yield case.copy(name, np.flip(case.voxels, axes), np.flip(case.truth, axes))
    for name, (a, b) in {"turned 90 degrees": (1, 2), "tipped 90 degrees": (0, 1)}.items():
        mm = case.mm.copy()
        mm[[a, b]] = mm[[b, a]]
        yield case.copy(name, np.rot90(case.voxels, axes=(a, b)), np.rot90(case.truth, axes=(a, b)), mm)
    yield case.copy("half the size", mm=case.mm / 2)
    if is_ct:
        for offset in (-1024, -100, 100, 1000):
            yield case.copy(f"offset by {offset}", case.voxels + offset)
    else:
        yield case.copy("inverted", np.nanmax(case.voxels) - case.voxels)
    yield case.noisy("drowned in noise", 4)
    yield case.blanked("a blank slice", case.middle, 1)
    yield case.blanked("a blank block", case.middle, max(1, case.length // 3))
    depth, height, width = case.voxels.shape
    yield case.beside("a pad at the edge", np.full((depth, height, width // 3), case.organ, np.float32))
    # A mask of either body alone would pass for the patient's, so only one of both is right.
    yield case.beside("a second body", case.voxels, case.truth)
