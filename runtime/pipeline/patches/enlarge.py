"""Labels going back by nearest neighbour, which only repeats voxels. They are measured before they are repeated."""

from collections.abc import Sequence

import numpy as np

from runtime.pipeline.kernels.components import PIECE, START, STOP, ComponentFinder, Components
from runtime.pipeline.patches.orientation import Axes
from runtime.pipeline.patches.prepare import Route
from runtime.support.compiled import kernel


class Enlargement:
    """Along axis `a` of the scan, voxels `edges[a][i]` up to the next edge repeat voxel `i` of the `picked` volume."""

    def __init__(self, routes: Sequence[Route], axes: Axes, shape: Sequence[int]) -> None:
        self._order = sorted(range(3), key=lambda number: axes[routes[number].axis][0])
        self._picks, self.edges = [], []
        for number, size in zip(self._order, shape, strict=True):
            route = routes[number]
            sources, first = route.positions.astype(np.intp), route.first
            if axes[route.axis][1]:
                sources, first = sources[::-1], size - route.covered.stop
            starts = np.flatnonzero(np.diff(sources, prepend=-1))
            self._picks.append(sources[starts])
            self.edges.append(first + np.append(starts, len(sources)))

    def picked(self, volume: np.ndarray) -> np.ndarray:
        """The voxels of a volume on the model's grid that go back, stored like the scan."""
        volume = volume.transpose(self._order)
        for axis, picks in enumerate(self._picks):
            volume = volume.take(picks, axis)
        return np.ascontiguousarray(volume)

    def write(self, picked: np.ndarray, target: np.ndarray, *, is_zeroed: bool = True) -> None:
        along_z, along_y, along_x = self.edges
        rows, columns = (np.repeat(np.arange(len(edges) - 1), np.diff(edges)) for edges in (along_y, along_x))
        box = slice(along_y[0], along_y[-1]), slice(along_x[0], along_x[-1])
        for plane, start, stop in zip(picked, along_z, along_z[1:], strict=False):
            if plane.any() or not is_zeroed:  # Pages that stay untouched take no memory.
                target[start:stop, *box] = plane.take(columns, axis=1).take(rows, axis=0)


class EnlargedFinder(ComponentFinder):
    """The components of `mask[first_slice:]`, found in the smaller volume that it repeats, where they are the same."""

    def __init__(self, picked: np.ndarray, enlargement: Enlargement, mask: np.ndarray, first_slice: int) -> None:
        super().__init__(picked)
        self._enlargement, self._enlarged, self._first_slice = enlargement, mask, first_slice

    def finish(self) -> Components:
        label, size, low, high = super().finish()
        along_z, along_y, along_x = self._enlargement.edges
        size[:] = 0
        _count_voxels(self._runs, self._row_starts, self._owner, along_z, along_y, along_x, size)
        for axis, edges in enumerate((along_z - self._first_slice, along_y, along_x)):
            low[:, axis], high[:, axis] = edges[low[:, axis]], edges[high[:, axis] + 1] - 1
        return Components(label, size, low, high)

    def erase(self, unwanted: np.ndarray) -> None:
        if unwanted.any():
            super().erase(unwanted)
            self._enlargement.write(self._mask, self._enlarged, is_zeroed=False)


@kernel
def _count_voxels(
    runs: np.ndarray,
    row_starts: np.ndarray,
    owner: np.ndarray,
    along_z: np.ndarray,
    along_y: np.ndarray,
    along_x: np.ndarray,
    size: np.ndarray,
) -> None:
    height = len(along_y) - 1
    for row in range(len(row_starts) - 1):
        z, y = row // height, row % height
        rows = (along_z[z + 1] - along_z[z]) * (along_y[y + 1] - along_y[y])
        for run in range(row_starts[row], row_starts[row + 1]):
            size[owner[runs[run, PIECE]]] += rows * (along_x[runs[run, STOP]] - along_x[runs[run, START]])
