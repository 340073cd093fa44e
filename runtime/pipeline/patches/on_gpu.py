"""Blend and paint on the GPU that ran the network, so that only labels are copied back. It needs PyTorch."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from runtime.backends.base import NOT_FINITE, blamed_on
from runtime.backends.torch.devices import computing_on, free_bytes
from runtime.errors import BackendError
from runtime.model.patches import Part
from runtime.pipeline.patches.blender import Blender, check_shape
from runtime.pipeline.patches.layout import Cell, Layout, Patch, patch_weights, running_order
from runtime.pipeline.patches.painter import Painter, Painting, overlay
from runtime.pipeline.patches.prepare import Prepared

# The scores that are painted at once. Interpolating holds three copies of them.
PAINTED_VALUES = 2**26
# The rest of the card is for painting, and for the network.
SHARE_OF_FREE_MEMORY = 0.5


def blender_on(device: str, painting: Painting, prepared: Prepared, workers: Executor) -> "Blender | GpuBlender":
    part, card = painting.part, torch.device(device)
    with blamed_on("torch"), computing_on(card):
        if _has_room(part, prepared, card):
            return GpuBlender(part, prepared, GpuPainter(painting, card, workers))
    return CopyingBlender(part, prepared, Painter(painting), workers)


def _has_room(part: Part, prepared: Prepared, device: torch.device) -> bool:
    """For the sums of one layer of patches."""
    outer = running_order(part.window, prepared.shape)[0]
    depth = min(part.window.size[outer], prepared.shape[outer])
    floats = math.prod(prepared.shape) // prepared.shape[outer] * depth * (part.outputs + 1)
    return 4 * floats <= SHARE_OF_FREE_MEMORY * free_bytes(device)


class CopyingBlender(Blender):
    """For a card without that room."""

    def add(self, patch: Patch, mirrored: Sequence[int], output: Tensor) -> None:  # type: ignore[override]
        with blamed_on("torch"), computing_on(output.device):
            copied = output.cpu().numpy()
        super().add(patch, mirrored, copied)


class GpuPainter(Painter):
    """The `workers` write its labels, which are all there after `finish`."""

    _library = torch

    def __init__(self, painting: Painting, device: torch.device, workers: Executor) -> None:
        self.device, self._workers, self._writing = device, workers, list[Future[None]]()
        super().__init__(painting)

    def finish(self) -> None:
        while self._writing:
            self._writing.pop().result()

    def _array(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(values, order="C")).to(self.device)

    def _on_host(self, values: Tensor) -> np.ndarray:
        return values.cpu().numpy()

    def _on_targets(self, cell: Cell, scores: Tensor) -> Tensor:
        for axis, (cells, weights) in enumerate(span.taps for span in cell):
            if weights[:, 1].any():
                low, high = (scores.index_select(axis, end) for end in self._array(cells.T))
                scores = low.lerp_(high, self._array(weights[:, 1]).view(-1, *[1] * (3 - axis)))
            elif not np.array_equal(cells[:, 0], range(scores.shape[axis])):
                scores = scores.index_select(axis, self._array(cells[:, 0]))
        return scores

    def _write_labels(self, cell: Cell, scores: Tensor, target: np.ndarray) -> None:
        found = self._on_host(self._values[self._winners(self._on_targets(cell, scores))])
        self._writing.append(self._workers.submit(overlay, found, target))


@dataclass
class _Open:
    """A cell's weighted `sums` so far, and the `total` of their weights."""

    sums: Tensor
    total: Tensor
    missing: int


class GpuBlender:
    """Its cells span the plane, since launching a kernel for each of many small ones would take longer than they do."""

    def __init__(self, part: Part, prepared: Prepared, painter: GpuPainter) -> None:
        self._part, self._painter, self._device = part, painter, painter.device
        outer = running_order(part.window, prepared.shape)[0]
        self.layout = Layout(part, prepared, [prepared.shape[axis] if axis == outer else None for axis in range(3)])
        self._weights = torch.from_numpy(patch_weights(part.window)).to(self._device)[..., None]
        self._open: dict[Cell, _Open] = {}

    def add(self, patch: Patch, mirrored: Sequence[int], output: Tensor) -> None:
        """`output` is [z, y, x, channel], for the patch flipped along the `mirrored` axes."""
        check_shape(self._part, output.shape)
        with blamed_on("torch"), computing_on(self._device):
            output = output.flip(list(mirrored)) if mirrored else output
            for cell in self.layout.cells_under(patch):
                held = self._open.pop(cell, None) or self._opened(cell)
                in_cell, in_patch = self.layout.overlap(cell, patch)
                held.sums[in_cell].addcmul_(output[in_patch], self._weights[in_patch])
                held.total[in_cell].add_(self._weights[in_patch])
                held.missing -= 1
                if held.missing:
                    self._open[cell] = held
                else:
                    self._paint(cell, held)
        if not self._open:
            self._painter.finish()

    def _opened(self, cell: Cell) -> _Open:
        shape = [len(span.voxels) for span in cell]
        sums, total = (self._weights.new_zeros((*shape, channels)) for channels in (self._part.outputs, 1))
        return _Open(sums, total, self.layout.runs_over(cell))

    def _paint(self, cell: Cell, held: _Open) -> None:
        mean = held.sums.div_(held.total)
        if not mean.sum().isfinite():
            raise BackendError(NOT_FINITE)
        outer, sizes = self.layout.order[0], [max(len(span.voxels), len(span.taps.cell)) for span in cell]
        whole, parts = cell[outer], math.ceil(math.prod(sizes) * len(self._part.values) / PAINTED_VALUES)
        step = math.ceil(len(whole.taps.cell) / parts)
        for start in range(0, len(whole.taps.cell), step):
            span = whole.only(slice(start, start + step))
            box = (outer, span.voxels.start - whole.voxels.start, len(span.voxels))
            # The painter rounds in place, and parts may share a slice.
            self._painter(
                (*cell[:outer], span, *cell[outer + 1 :]), mean.narrow(*box).clone(), held.total.narrow(*box)[..., 0]
            )
