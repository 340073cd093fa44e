"""One scan, from voxels in memory to a cleaned result."""

import numpy as np

from runtime.backends.base import Backend
from runtime.clean_up import clean_up
from runtime.memory import zeros
from runtime.pipeline import Flag, Progress, Timings, run_network
from runtime.preprocess import ModelView
from runtime.result import Result
from runtime.scan import Scan
from runtime.spec import ModelSpec
from runtime.stitch import Stitcher


def segment_scan(
    scan: Scan,
    spec: ModelSpec,
    backend: Backend,
    *,
    model_sha256: str = "",
    slices: range | None = None,
    probabilities: bool = False,
    skip_empty: bool = True,
    timings: Timings | None = None,
    progress: Progress | None = None,
    cancel: Flag | None = None,
) -> Result:
    shape = scan.voxels.shape
    slices, timings = slices or range(shape[0]), Timings() if timings is None else timings
    mask = zeros(shape, np.uint8)
    maps = zeros((len(spec.labels), *shape), np.float32) if probabilities else None
    skip_empty = skip_empty and not probabilities
    with timings.stage("preprocess"):
        view = ModelView(scan, spec, skip_air=skip_empty)
    # Skipping slices can miss thin, separate pieces, so it is only for models that would discard those.
    skip_slices = skip_empty and spec.clean_up.keep_largest
    run_network(view, backend, Stitcher(view.grid, spec, mask, slices, maps), timings, progress, cancel, skip_slices)
    return finish(scan, mask, spec, backend, model_sha256, timings, slices, maps)


def finish(
    scan: Scan,
    mask: np.ndarray,
    spec: ModelSpec,
    backend: Backend,
    model_sha256: str,
    timings: Timings,
    slices: range,
    probabilities: np.ndarray | None = None,
) -> Result:
    """Clean the raw mask, and note what its reader should know."""
    with timings.stage("clean_up"):
        organs = clean_up(mask, spec, scan.voxel_ml, slices)
    warnings = list(scan.warnings)
    if spec.timing_only:
        warnings.append("this model has random weights and is for timing only: its mask means nothing")
    for organ in organs:
        if not organ.voxels:
            warnings.append(f"no {organ.name} was found")
        elif organ.cut_off:
            warnings.append(f"the {organ.name} mask is cut off by the edge of the view: its volume is of the part seen")
    return Result(
        scan,
        mask,
        organs,
        slices,
        probabilities,
        spec,
        model_sha256,
        backend.name,
        backend.device,
        backend.precision,
        timings,
        warnings,
    )
