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
from runtime.pipeline.schedule import Flag, Progress, Timings, run_network
from runtime.pipeline.shortcuts import Logits, take_shortcuts
from runtime.pipeline.stitch import Stitcher
from runtime.pipeline.view import ModelView
from runtime.scan import Scan
from runtime.segmentation import Origin, Segmentation
from runtime.support.memory import zeros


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
    skip_empty = skip_empty and not probabilities
    with timings.stage("preprocess"):
        view = ModelView(scan, spec, skip_air=skip_empty, others=others)
    # Skipping slices can miss thin, separate pieces, so it is only for models that would discard those.
    skip_slices = skip_empty and spec.clean_up.keep_largest
    run = partial(run_network, backend=backend, timings=timings, cancel=cancel, skip_slices=skip_slices)
    meter = _Meter(progress)

    def gather(grid: Grid, start: float, end: float) -> Logits:
        run(view.on(grid), target=(logits := Logits(grid, spec)), progress=meter.between(start, end))
        return logits

    short = take_shortcuts(view.grid, spec, gather) if skip_empty and len(slices) == len(mask) else None
    stitcher = Stitcher(short.grid if short else view.grid, spec, mask, slices=slices, probabilities=maps)
    if short:
        with timings.stage("stitch"):
            stitcher.add(short.wanted, short.values)
    else:
        run(view, target=stitcher, progress=meter.between(meter.share, 1))
    result = finished(labels=labels, components=stitcher.components, shell=stitcher.shell)
    if others or not is_worth_mirroring(result):
        return result
    with timings.stage("plausibility"):
        again = partial(segment_scan, backend=backend, labels=labels, cancel=cancel)
        return judged_against_its_mirror_images(result, thinned(scan, spec, slices), again)


class _Meter:
    """Progress that never falls, over passes that each count from 0 to 1."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress, self.share = progress, 0.0

    def between(self, start: float, end: float) -> Progress:
        def report(done: float) -> None:
            self.share = end if done == 1 else start + (end - start) * done
            if self._progress:
                self._progress(self.share)

        return report
