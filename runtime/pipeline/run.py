"""One scan, from voxels in memory to a cleaned result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from runtime.backends.base import Backend
from runtime.backends.ensemble import Ensemble
from runtime.model.spec import ModelSpec
from runtime.pipeline.finish import finish
from runtime.pipeline.grid import Grid
from runtime.pipeline.mirror import is_worth_mirroring, judged_against_its_mirror_images, thinned
from runtime.pipeline.patches.caveats import patch_caveats
from runtime.pipeline.patches.run import Canvas, run_patches
from runtime.pipeline.schedule import Flag, Progress, Timings, run_network, run_slabs
from runtime.pipeline.shortcuts import take_shortcuts
from runtime.pipeline.slabs import Add, Slab
from runtime.pipeline.stitch import Stitcher
from runtime.pipeline.view import ModelView
from runtime.scan import Scan
from runtime.segmentation import Origin, Segmentation
from runtime.support.memory import zeros

# From this size, the network hands back its working memory before the mask takes its own.
LARGE_SCAN_VOXELS = 2**26
# Probabilities pass through several copies of this many slices.
STITCHED_SLICES = 8


def segment_scan(
    scan: Scan,
    spec: ModelSpec,
    backend: Backend,
    *,
    others: Sequence[Scan] = (),
    labels: Sequence[str] | None = None,
    model_sha256: str = "",
    slices: range | None = None,
    probabilities: bool = False,
    skip_empty: bool = True,
    timings: Timings | None = None,
    progress: Progress | None = None,
    cancel: Flag | None = None,
) -> Segmentation:
    """`others` are the further channels, stored like `scan`. Given `labels`, the result holds no others."""
    shape = scan.voxels.shape
    slices, timings = slices or range(shape[0]), Timings() if timings is None else timings
    mask = zeros(shape, np.uint8)
    maps = zeros((len(spec.labels), *shape), np.float32) if probabilities else None
    origin = Origin(spec, model_sha256, backend.precision)
    finished = partial(
        finish, scan, mask, origin=origin, backend=backend, timings=timings, slices=slices, probabilities=maps
    )
    if spec.patches:
        assert isinstance(backend, Ensemble)
        caveats = patch_caveats(scan, spec)
        components = run_patches(
            [scan, *others],
            spec,
            backend,
            Canvas(mask, {} if maps is None else dict(zip(spec.values, maps, strict=True))),
            values={v for v, name in zip(spec.values, spec.labels, strict=True) if labels is None or name in labels},
            slices=slices,
            timings=timings,
            progress=progress,
            cancel=cancel,
        )
        result = finished(labels=labels, components=components)
        return replace(result, warnings=[*caveats, *result.warnings])
    may_take_shortcuts = skip_empty and len(slices) == len(mask)
    # Probabilities are wanted everywhere, which only the averaging of thin slices still gives.
    skip_empty = skip_empty and not probabilities
    shortened = spec if skip_empty else replace(spec, shortcuts=replace(spec.shortcuts, locate=False))
    with timings.stage("preprocess"):
        view = ModelView(scan, spec, skip_air=skip_empty, others=others)
    # Skipping slices can miss thin, separate pieces, so it is only for models that would discard those.
    skip_slices = skip_empty and spec.clean_up.keep_largest
    meter = _Meter(progress)

    def run(grid: Grid, slabs: Sequence[Slab], add: Add, shares: tuple[float, float], *, rough: bool = False) -> None:
        part = view.on(grid)
        run_slabs(
            part, backend, slabs, add=add, shares=shares, progress=meter, rough=rough, timings=timings, cancel=cancel
        )

    short = take_shortcuts(view.grid, shortened, run, skip_slices=skip_slices) if may_take_shortcuts else None
    stitcher = Stitcher(short.grid if short else view.grid, spec, mask, slices=slices, probabilities=maps)
    if short:
        with timings.stage("stitch"):
            if mask.size >= LARGE_SCAN_VOXELS:
                backend.rest()
            for start in range(0, short.grid.z.size, STITCHED_SLICES):
                kept = range(short.grid.z.size)[start : start + STITCHED_SLICES]
                stitcher.add(kept, np.ascontiguousarray(short.values[:, kept.start : kept.stop]))
        meter(1)
    else:
        rest = meter.onwards()
        run_network(view, backend, stitcher, timings=timings, progress=rest, cancel=cancel, skip_slices=skip_slices)
    result = finished(labels=labels, components=stitcher.components, shell=stitcher.shell)
    if others or not is_worth_mirroring(result):
        return result
    with timings.stage("plausibility"):
        again = partial(segment_scan, backend=backend, labels=labels, cancel=cancel)
        return judged_against_its_mirror_images(result, thinned(scan, spec, slices), again)


class _Meter:
    """Progress that never falls, though the whole grid may have to run after a shortcut has."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress, self._share = progress, 0.0

    def __call__(self, share: float) -> None:
        if self._progress and share > self._share:
            self._progress(share)
        self._share = max(self._share, share)

    def onwards(self) -> Progress:
        """For a pass that counts from 0 to 1 over what is left."""
        start = self._share
        return lambda done: self(1 if done == 1 else start + (1 - start) * done)
