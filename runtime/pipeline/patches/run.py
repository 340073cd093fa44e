"""One scan through each part of an imported model, and its labels back to the scan's grid."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from runtime.backends.base import Backend
from runtime.backends.ensemble import Ensemble
from runtime.model.patches import Patches
from runtime.model.spec import ModelSpec
from runtime.pipeline.kernels.components import ComponentFinder
from runtime.pipeline.largest import keep_largest_of
from runtime.pipeline.patches.blender import Blender
from runtime.pipeline.patches.enlarge import EnlargedFinder, Enlargement
from runtime.pipeline.patches.feed import patch_jobs
from runtime.pipeline.patches.orientation import model_axes, oriented
from runtime.pipeline.patches.painter import Painter, Painting
from runtime.pipeline.patches.prepare import Prepared
from runtime.pipeline.patches.volumes import Box, Stored
from runtime.pipeline.schedule import Flag, Progress, Timings, run_jobs
from runtime.scan import Scan
from runtime.scan.axes import reorient
from runtime.support.cpu import usable_cores
from runtime.support.memory import release_freed_memory, zeros

if TYPE_CHECKING:
    from runtime.pipeline.patches.on_gpu import GpuBlender

# A shared grid of up to this many voxels is computed once for all parts.
HELD_VOXELS = 2**26
# The slices by which TotalSegmentator's thirds reach into each other.
THIRDS_MARGIN = 20


@dataclass(frozen=True)
class Canvas:
    """The `labels` of a grid, and the `probabilities` that were asked for, by mask value."""

    labels: np.ndarray
    probabilities: Mapping[int, np.ndarray]

    def turned(self, axes: Sequence[tuple[int, bool]]) -> "Canvas":
        maps = {value: reorient(volume, list(axes)) for value, volume in self.probabilities.items()}
        return Canvas(reorient(self.labels, list(axes)), maps)

    def lying_like(self, prepared: Prepared) -> "Canvas":
        return self.turned([(axis, False) for axis in prepared.order])


def run_patches(
    scans: Sequence[Scan],
    spec: ModelSpec,
    backend: Ensemble,
    result: Canvas,
    *,
    values: set[int],
    slices: range,
    timings: Timings,
    progress: Progress | None,
    cancel: Flag | None,
) -> ComponentFinder | None:
    """Fill these `slices` of the zeroed `result`, which is stored like the scans, from the parts that hold `values`.

    Returns a quicker way to find the components of those slices, where there is one.
    """
    patches = spec.patches
    assert patches
    axes = model_axes(scans[0], patches)
    with timings.stage("preprocess"):
        whole = oriented(scans, spec, axes)
        shared = whole.after(patches.steps, back_by_nearest=True).only(_box_of(slices, axes, whole.shape))
        if patches.steps and math.prod(shared.shape) <= HELD_VOXELS:
            shared = replace(shared, channels=[Stored.of(channel) for channel in shared.channels])
    canvas = result.turned(axes)
    if patches.steps:
        maps = {value: zeros(shared.shape, np.float32) for value in result.probabilities}
        canvas = Canvas(zeros(shared.shape, np.uint8), maps)
    pieces = list(_pieces(shared, patches))
    chosen = [number for number, part in enumerate(patches.parts) if values & set(part.values)]
    runs = [(number, piece) for number in chosen for piece in pieces]
    with ThreadPoolExecutor(backend.threads or usable_cores(), "slabseg") as workers:
        for done, (number, piece) in enumerate(runs):
            report = partial(_report, progress, done=done, runs=len(runs))
            _run_part(
                spec, number, piece, backend, canvas, workers=workers, timings=timings, cancel=cancel, report=report
            )
    if len(chosen) > 1:
        backend.select(())  # The next scan starts with another part.
    components = None
    if patches.steps and pieces:
        with timings.stage("stitch"):
            release_freed_memory()
            # The largest piece of a part of the scan need not be the largest of all.
            if patches.largest_of and len(slices) == len(result.labels):
                keep_largest_of(canvas.labels, patches.largest_of)
            components = _enlarge(canvas, Enlargement(shared.routes, axes, result.labels.shape), result, slices)
    return None if _erase_outside_the_view(scans[0].voxels, result.labels) else components


def _run_part(
    spec: ModelSpec,
    number: int,
    piece: Prepared,
    backend: Ensemble,
    canvas: Canvas,
    *,
    workers: Executor,
    timings: Timings,
    cancel: Flag | None,
    report: Progress,
) -> None:
    assert spec.patches
    part, networks = spec.patches.parts[number], [n for n, owner in enumerate(spec.patches.owners) if owner == number]
    with timings.stage("preprocess"):
        prepared = piece.after(part.steps, back_by_nearest=False)
    with timings.stage("network"):
        folds = backend.select(networks)
    target = canvas.lying_like(prepared)
    painting = Painting(spec, part, backend.heads[networks[0]], target.labels, target.probabilities)
    blender = _blender(painting, prepared, folds[0], workers)
    jobs = patch_jobs(prepared.channels, part.window, blender, folds, workers=workers, timings=timings)
    count = blender.layout.runs
    run_jobs(jobs, timings=timings, cancel=cancel, report=lambda taken: report(taken / count))
    for fold in folds:
        fold.rest()


def _blender(painting: Painting, prepared: Prepared, backend: Backend, workers: Executor) -> "Blender | GpuBlender":
    if not backend.lanes[0].keeps_output:
        return Blender(painting.part, prepared, Painter(painting), workers)
    from runtime.pipeline.patches.on_gpu import blender_on

    return blender_on(backend.device, painting, prepared, workers)


def _enlarge(canvas: Canvas, enlargement: Enlargement, result: Canvas, slices: range) -> ComponentFinder:
    enlargement.write(labels := enlargement.picked(canvas.labels), result.labels)
    for value, volume in canvas.probabilities.items():
        enlargement.write(enlargement.picked(volume), result.probabilities[value])
    return EnlargedFinder(labels, enlargement, result.labels, slices.start)


def _erase_outside_the_view(voxels: np.ndarray, mask: np.ndarray) -> bool:
    """Whether any label lay where the scan is NaN."""
    has_erased = False
    for values, labels in zip(voxels, mask, strict=True) if voxels.dtype.kind == "f" else ():
        if labels[unseen := np.isnan(values)].any():
            labels[unseen], has_erased = 0, True
    return has_erased


def _report(progress: Progress | None, share: float, *, done: int, runs: int) -> None:
    if progress:
        progress((done + share) / runs)


def _box_of(slices: range, axes: Sequence[tuple[int, bool]], shape: Sequence[int]) -> Box:
    """Where the scan's `slices` lie once it is turned."""
    return tuple(
        slice(0, size) if stored else slice(size - slices.stop, size - slices.start) if flipped
        else slice(slices.start, slices.stop)
        for (stored, flipped), size in zip(axes, shape, strict=True)
    )  # fmt: skip


def _pieces(shared: Prepared, patches: Patches) -> Iterator[Prepared]:
    """The shared grid as a new start, whole or in thirds, with routes to those of its voxels that go back."""
    if not all(route.positions.size for route in shared.routes):
        return
    used = tuple(slice(int(route.positions[0]), int(route.positions[-1]) + 1) for route in shared.routes)
    whole, depth = Prepared.start(shared.channels, shared.spacing).only(used), shared.shape[0]
    if not patches.thirds_above or math.prod(shared.shape) <= patches.thirds_above or depth <= 10 * THIRDS_MARGIN:
        yield whole
        return
    plane, third = [slice(0, size) for size in shared.shape[1:]], depth // 3
    for start, stop in ((0, third), (third, 2 * third), (2 * third, depth)):
        read = slice(max(start + 1 - THIRDS_MARGIN, 0), min(stop + THIRDS_MARGIN, depth))
        yield whole.cropped((read, *plane)).only((slice(start, stop), *plane))
