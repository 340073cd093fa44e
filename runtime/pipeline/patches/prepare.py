"""Take a scan through an imported model's steps, and remember the way back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from runtime.model.steps import Crop, Normalise, Pad, Resample, Step, Transpose
from runtime.pipeline.patches.intensities import normalised
from runtime.pipeline.patches.padding import Padded, grown
from runtime.pipeline.patches.resampling import Regridding, Resampled
from runtime.pipeline.patches.volumes import Box, Rearranged, Volume


@dataclass(frozen=True)
class Route:
    """Along one axis of a grid: voxel `first + i` of the starting grid's `axis` lies at `positions[i]`, which rise."""

    axis: int
    first: int
    positions: np.ndarray

    @property
    def covered(self) -> slice:
        return slice(self.first, self.first + len(self.positions))

    def only(self, wanted: slice) -> "Route":
        """For these voxels of the starting grid."""
        start, stop = max(wanted.start - self.first, 0), max(wanted.stop - self.first, 0)
        return Route(self.axis, self.first + start, self.positions[start:stop])

    def cropped(self, kept: slice) -> "Route":
        """To a grid that was cut down to `kept`. Voxels that lie a whole step beyond that are background."""
        start = int(np.searchsorted(self.positions, kept.start - 1, "right"))
        stop = int(np.searchsorted(self.positions, kept.stop))
        return Route(self.axis, self.first + start, self.positions[start:stop] - kept.start)


@dataclass(frozen=True)
class Prepared:
    """The `channels` on one grid, with the `routes` from it to the grid on which they started."""

    channels: Sequence[Volume]
    spacing: tuple[float, ...]
    routes: tuple[Route, ...]

    @classmethod
    def start(cls, channels: Sequence[Volume], spacing: Sequence[float]) -> "Prepared":
        routes = (Route(axis, 0, np.arange(size, dtype=float)) for axis, size in enumerate(channels[0].shape))
        return cls(channels, tuple(spacing), tuple(routes))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels[0].shape

    @property
    def order(self) -> list[int]:
        """How the starting grid must be transposed to lie like this one."""
        return [route.axis for route in self.routes]

    def after(self, steps: Sequence[Step], *, back_by_nearest: bool) -> "Prepared":
        prepared = self
        for step in steps:
            match step:
                case Transpose():
                    prepared = prepared._transposed(step.order)
                case Crop():
                    prepared = prepared.cropped(grown(_occupied_box(prepared.channels, step), multiple=step.multiple))
                case Pad():
                    whole = tuple(slice(0, size) for size in prepared.shape)
                    prepared = prepared.cropped(grown(whole, least=step.least, multiple=step.multiple))
                case Normalise():
                    prepared = replace(prepared, channels=normalised(prepared.channels, step))
                case Resample():
                    prepared = prepared._resampled(step, back_by_nearest)
        return prepared

    def cropped(self, box: Box) -> "Prepared":
        """The box may reach beyond the grid."""
        indices = [range(part.start, part.stop) for part in box]
        overhangs = any(run.start < 0 or run.stop > size for run, size in zip(indices, self.shape, strict=True))
        channels = [
            Padded(channel, box) if overhangs else Rearranged(channel, (0, 1, 2), indices) for channel in self.channels
        ]
        return Prepared(channels, self.spacing, tuple(map(Route.cropped, self.routes, box)))

    def only(self, wanted: Box) -> "Prepared":
        """With routes to just this box of the starting grid."""
        return replace(self, routes=tuple(route.only(wanted[route.axis]) for route in self.routes))

    def _transposed(self, order: Sequence[int]) -> "Prepared":
        indices = [range(self.shape[axis]) for axis in order]
        return Prepared(
            channels=[Rearranged(channel, order, indices) for channel in self.channels],
            spacing=tuple(self.spacing[axis] for axis in order),
            routes=tuple(self.routes[axis] for axis in order),
        )

    def _resampled(self, step: Resample, back_by_nearest: bool) -> "Prepared":
        regridding = Regridding(step, self.shape, self.spacing)
        if regridding.changes_nothing:
            return replace(self, spacing=regridding.spacing)
        routes = []
        for axis, route in enumerate(self.routes):
            positions = regridding.back(axis)[route.positions.astype(int)]
            if back_by_nearest or axis == regridding.thick_back:
                positions = regridding.nearest(positions)
            routes.append(replace(route, positions=positions.clip(0, regridding.shape[axis] - 1)))
        channels = [Resampled(channel, regridding) for channel in self.channels]
        return Prepared(channels, regridding.spacing, tuple(routes))


def _occupied_box(channels: Sequence[Volume], step: Crop) -> Box:
    """The whole volume if nothing is in it."""
    seen = [np.zeros(size, bool) for size in channels[0].shape]
    for channel in channels:
        for box in channel.chunks():
            values = channel.read(box)
            occupied = values != 0 if step.above is None else values > step.above
            plane: np.ndarray = np.asarray(occupied.any(axis=0))
            seen[0][box[0]] |= occupied.any(axis=(1, 2))
            seen[1] |= plane.any(axis=1)
            seen[2] |= plane.any(axis=0)
    parts = []
    for along, margin in zip(seen, step.margin, strict=True):
        start, stop = int(along.argmax()) - margin, len(along) - int(along[::-1].argmax()) + margin
        parts.append(slice(start, stop) if step.overhangs else slice(max(start, 0), min(stop, len(along))))
    return tuple(parts)
