"""Measuring what a model's right masks look like, so that the runtime can refuse the others."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from export.labelled.altered import ordinary_copies
from export.labelled.dataset import Case, Dataset
from export.labelled.metrics import mean_dice
from runtime.backends.base import Backend
from runtime.model.limits import LabelLimits, Limits
from runtime.model.spec import ModelSpec
from runtime.pipeline.clean_up import clean_up
from runtime.pipeline.plausibility import removed_share
from runtime.pipeline.run import segment_scan
from runtime.segmentation import Segmentation

CASES_RUN, CASES_MEASURED = 12, 24
# An altered copy counts as right while it scores within this of the case itself.
DICE_SLACK = 0.05
# Under this on validation, a model has no right masks to learn limits from.
MIN_DICE = 0.6
# If the part that clean-up removed was the organ's, what stays has a Dice of 0.82.
REMOVED_SHARE = 0.3
# Room for a patient twice as large as any seen, and for other contrast phases, fat and denser bone.
VOLUME_MARGIN, MARGIN_HU, MARGIN_OF_HU = 3.5, 150, 1.5


def measure_limits(
    spec: ModelSpec, backend: Backend, dataset: Dataset, validation: Sequence[Case], *, seconds: float = math.inf
) -> Limits | None:
    """None if the model is seldom right. Few `validation` cases give wide limits; after `seconds`, none is begun."""
    unlimited = Limits(shell_mm=1e9, removed_share=1, labels=(LabelLimits(max_ml=1e9),) * len(spec.labels))
    spec, deadline = replace(spec, limits=unlimited), time.monotonic() + seconds
    shells: list[float] = []
    removed, scores = [0.0], []
    for case in spread(validation, CASES_RUN):
        score, results = _right_results(spec, backend, dataset, case)
        scores.append(score)
        shells += filter(None, (result.models[0].shell_mm for result in results))
        removed += map(removed_share, results)
        if time.monotonic() > deadline:
            break
    if not shells or np.mean(scores) < MIN_DICE:
        return None
    count = len(scores)
    return Limits(
        shell_mm=round(max(shells) * (1.12 + 0.6 / count), 3),
        removed_share=round(min(1, max(REMOVED_SHARE, max(removed) * (1.5 + 1 / count))), 3),
        labels=_label_limits(spec, dataset),
    )


def _right_results(spec: ModelSpec, backend: Backend, dataset: Dataset, case: Case) -> tuple[float, list[Segmentation]]:
    """The case's Dice; and its result, with those of its ordinary copies that score about as well."""
    scan, truth = dataset.read(case)
    others = dataset.read_others(case, scan)
    results = [segment_scan(scan, spec, backend, others=others)]
    score = mean_dice(results[0].mask, truth, len(spec.labels))
    if not truth.any() or not results[0].mask.any():
        return score, results
    for first, *rest in zip(*(ordinary_copies(channel, truth) for channel in (scan, *others)), strict=True):
        result = segment_scan(first.scan, spec, backend, others=[copy.scan for copy in rest])
        if mean_dice(result.mask, first.truth, len(spec.labels)) >= score - DICE_SLACK:
            results.append(result)
    return score, results


def _label_limits(spec: ModelSpec, dataset: Dataset) -> tuple[LabelLimits, ...]:
    """From the labels alone, so training cases serve too."""
    seen: list[list[tuple[float, float, bool]]] = [[] for _ in spec.labels]
    for case in spread(dataset.cases(), CASES_MEASURED):
        scan, truth = dataset.read(case)
        for rows, organ in zip(seen, clean_up(truth.copy(), spec, scan.voxel_ml), strict=True):
            if organ.box:
                mean = np.nanmean(scan.voxels[organ.box][truth[organ.box] == organ.value])
                rows.append((organ.voxels * scan.voxel_ml, float(mean), organ.cut_off))
    return tuple(_limits_of(np.array(rows), is_ct=spec.modality == "CT") for rows in seen)


def _limits_of(rows: np.ndarray, *, is_ct: bool) -> LabelLimits:
    if not rows.size:
        return LabelLimits(max_ml=1e9)
    millilitres, means, cut_off = rows.T
    # A lesion's size varies far more than an organ's.
    variety = max(1, millilitres.max() / np.median(millilitres) / 2)
    margin = max(MARGIN_HU, MARGIN_OF_HU * np.abs(means).max())
    return LabelLimits(
        max_ml=float(f"{millilitres.max() * (VOLUME_MARGIN + 4 / len(rows)) * variety:.2g}"),
        mean_hu=(round(means.min() - margin), round(means.max() + margin)) if is_ct else None,
        usually_cut_off=bool(cut_off.mean() > 0.6),
    )


def spread(cases: Sequence[Case], most: int) -> Sequence[Case]:
    return cases[:: math.ceil(len(cases) / most)]
