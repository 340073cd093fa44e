"""Choosing the threshold and the clean-up on validation cases."""

from dataclasses import replace
from itertools import product

import numpy as np

from export.labelled.dataset import Case, Dataset
from export.labelled.metrics import mean_dice
from runtime.backends.base import Backend, BlockingLane
from runtime.model.spec import CleanUp, ModelSpec
from runtime.pipeline.clean_up import clean_up
from runtime.pipeline.run import segment_scan
from train.recipe import Recipe

THRESHOLDS = (0.5, 0.4, 0.6, 0.3, 0.7)
# A choice must beat the plainer ones before it by this much, or it is taken for noise.
MIN_GAIN = 2e-4


def tune(
    dataset: Dataset, cases: list[Case], recipe: Recipe, spec: ModelSpec, backend: Backend
) -> tuple[ModelSpec, float]:
    """The best of what the recipe leaves open, and its mean Dice."""
    organs_ml = []
    for scan, truth in map(dataset.read, cases):
        organs_ml += [count * scan.voxel_ml for count in np.bincount(truth[truth > 0]) if count]
    speck_ml = round(0.02 * float(min(organs_ml, default=0)), 4)
    clean_ups = [CleanUp(), CleanUp(min_ml=speck_ml), CleanUp(min_ml=speck_ml, keep_largest=True)]
    clean_ups = [recipe.clean_up] if recipe.clean_up else clean_ups
    thresholds = [recipe.threshold] if recipe.threshold else THRESHOLDS

    scores = dict.fromkeys(product(thresholds, clean_ups), 0.0)
    for case in cases:
        scan, truth = dataset.read(case)
        others, remembering = dataset.read_others(case, scan), _remembering(backend)
        for threshold in thresholds:
            uncleaned = replace(spec, threshold=threshold, clean_up=CleanUp())
            raw = segment_scan(scan, uncleaned, remembering, others=others).mask
            for rule in clean_ups:
                clean_up(mask := raw.copy(), replace(spec, clean_up=rule), scan.voxel_ml, voxel_mm=scan.spacing[::-1])
                scores[threshold, rule] += mean_dice(mask, truth, len(spec.labels)) / len(cases)
    best = next(iter(scores))
    for choice, score in scores.items():
        if score > scores[best] + MIN_GAIN:
            best = choice
    return replace(spec, threshold=best[0], clean_up=best[1]), scores[best]


def _remembering(backend: Backend) -> Backend:
    """Runs the network once for each slab, however many thresholds are tried on it."""
    seen: dict[bytes, np.ndarray] = {}

    def network(slab: np.ndarray) -> np.ndarray:
        if (key := slab.tobytes()) not in seen:
            seen[key] = backend.lanes[0].run(slab[0])[None]
        return seen[key]

    return Backend(backend.name, backend.device, backend.precision, [BlockingLane(network)])
