"""From a model's raw mask to its result: clean it, measure it, judge it, and note what its reader should know."""

from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

import numpy as np

from runtime.backends.base import Backend
from runtime.caveats import Caveat
from runtime.errors import ImplausibleError
from runtime.pipeline.clean_up import clean_up
from runtime.pipeline.kernels.components import ComponentFinder
from runtime.pipeline.plausibility import judge
from runtime.pipeline.schedule import Timings
from runtime.pipeline.shell import Shell
from runtime.pipeline.warnings import mask_warnings
from runtime.scan import Scan
from runtime.segmentation import Origin, Segmentation

Finished = TypeVar("Finished", bound=Segmentation)
RANDOM_WEIGHTS = Caveat(
    "random_weights", "this model has random weights and is for timing only: its mask means nothing"
)


def finish(
    scan: Scan,
    mask: np.ndarray,
    *,
    origin: Origin,
    backend: Backend,
    timings: Timings,
    slices: range,
    probabilities: np.ndarray | None = None,
    components: ComponentFinder | None = None,
    shell: Shell | None = None,
    labels: Collection[str] | None = None,
) -> Segmentation:
    """`components` may have been fed `mask[slices]` already. Given `labels`, the others are erased and left out."""
    spec = origin.spec
    with timings.stage("clean_up"):
        organs = clean_up(
            mask, spec, scan.voxel_ml, slices, components=components, labels=labels, voxel_mm=scan.spacing[::-1]
        )
    if probabilities is not None and len(probabilities) > len(organs):
        probabilities = probabilities[[spec.labels.index(organ.name) for organ in organs]]
    result = Segmentation(
        scan=scan,
        mask=mask,
        organs=organs,
        slices=slices,
        probabilities=probabilities,
        models=(origin,),
        backend=backend.name,
        device=backend.device,
        timings=timings,
        warnings=[*scan.warnings, *backend.warnings, *[RANDOM_WEIGHTS] * spec.timing_only],
    )
    if spec.limits:
        with timings.stage("plausibility"):
            shell_mm = shell.thickness_around(result.box) if shell else None
            result = replace(result, models=(origin._replace(shell_mm=shell_mm),))
            doubt, reasons = judge(result, spec.limits)
        result = replace(result, doubt=doubt, reasons=reasons)
    return replace(result, warnings=[*result.reasons, *result.warnings, *mask_warnings(result)])


def refuse_implausible(result: Finished) -> Finished:
    if result.reasons:
        raise ImplausibleError(result.reasons, result)
    return result
