"""Measuring what a model's right masks look like, so that the runtime can refuse the others."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from export.labelled.altered import MIRRORING, Copy, mangled_copies, ordinary_copies
from export.labelled.dataset import Case, Dataset
from export.labelled.metrics import mean_dice
from runtime.backends.base import Backend
from runtime.errors import ScanError
from runtime.model.limits import LabelLimits, Limits
from runtime.model.spec import ModelSpec
from runtime.pipeline.clean_up import clean_up
from runtime.pipeline.mirror import SAME_ORGAN
from runtime.pipeline.plausibility import removed_share
from runtime.pipeline.run import segment_scan
from runtime.pipeline.suitability import check_suitable
from runtime.scan import Scan

CASES_RUN, CASES_MANGLED, CASES_MEASURED = 12, 4, 24
# An altered copy is right while it scores within the first of these of the case itself, and wrong beyond the second.
RIGHT_DICE_LOSS, WRONG_DICE_LOSS = 0.05, 0.15
# Under this on validation, a model has no right masks to learn limits from.
MIN_DICE = 0.6
# The least room over the shells of ordinary masks, and over those of right masks in mangled scans.
ORDINARY_MARGIN, MANGLED_MARGIN = 1.12, 1.05
# If the part that clean-up removed was the organ's, what stays has a Dice of 0.82.
REMOVED_SHARE = 0.3
# Room for a patient twice as large as any seen, and for other contrast phases, fat and denser bone.
VOLUME_MARGIN, MARGIN_HU, MARGIN_OF_HU = 3.5, 150, 1.5

Copies = Callable[..., Iterator[Copy]]


class _Trial(NamedTuple):
    """The mask of one copy of a case. `shell_mm` is None if it is empty."""

    change: str
    dice: float
    dice_loss: float
    shell_mm: float | None
    millilitres: float
    removed: float
    is_refused: bool


def measure_limits(
    spec: ModelSpec,
    backend: Backend,
    dataset: Dataset,
    validation: Sequence[Case],
    *,
    seconds: float = math.inf,
    no_organ: Iterable[Scan] = (),
) -> Limits | None:
    """None if the model is seldom right. Few `validation` cases give wide limits; after `seconds`, only the first runs.

    The masks of scans with `no_organ` show how far the limits can give way to right masks of kinds that the data lacks.
    """
    deadline = time.monotonic() + seconds
    limits = Limits(shell_mm=1e9, removed_share=1, labels=_label_limits(spec, dataset))

    def run(copies: Copies, most: int, limits: Limits) -> Iterator[list[_Trial]]:
        for case in spread(validation, most):
            trials = _trials(replace(spec, limits=limits), backend, dataset, case, copies)
            if time.monotonic() < deadline or (case is validation[0] and copies is ordinary_copies):
                yield list(trials)
            elif case is validation[0]:  # Even a run that is out of time must learn whether its organ is one-sided.
                yield list(islice((trial for trial in trials if trial.change == "mirrored"), 1))

    cases = list(run(ordinary_copies, CASES_RUN, limits))
    ordinary = [trial for trial in chain(*cases) if trial.dice_loss <= RIGHT_DICE_LOSS]
    shells = [trial.shell_mm for trial in ordinary if trial.shell_mm]
    if not shells or np.mean([unaltered.dice for unaltered, *_ in cases]) < MIN_DICE:
        return None
    removed = max(trial.removed for trial in ordinary) * (1.5 + 1 / len(cases))
    limits = replace(limits, removed_share=round(min(1, max(REMOVED_SHARE, removed)), 3))
    mangled = list(chain(*run(mangled_copies, CASES_MANGLED, limits)))
    mirrored = [trial.dice for trial in mangled if trial.change == "mirrored"]
    is_one_sided = len(spec.inputs) == 1 and bool(mirrored) and bool(np.median(mirrored) < SAME_ORGAN)
    usual_ml = round(float(np.median([unaltered.millilitres for unaltered, *_ in cases])), 1)
    # A one-sided model's mirrored scans have a check of their own.
    judged = [trial for trial in mangled if not (is_one_sided and trial.change in MIRRORING)]
    found = (segment_scan(scan, replace(spec, limits=limits), backend) for scan in no_organ)
    strays = [mm for result in found if not result.reasons and (mm := result.models[0].shell_mm)]
    shell_mm = _shell_limit(max(shells), len(cases), judged, strays)
    return replace(limits, shell_mm=shell_mm, one_sided_ml=usual_ml if is_one_sided else None)


def _shell_limit(ordinary_mm: float, cases: int, mangled: Sequence[_Trial], strays_mm: Sequence[float]) -> float:
    """Room for the next patient, and for right masks of mangled scans, but none for a wrong mask that needs it."""
    least = ORDINARY_MARGIN * ordinary_mm
    shells = [(trial.shell_mm, trial.dice_loss) for trial in mangled if trial.shell_mm and not trial.is_refused]
    wrong_mm = (*strays_mm, *(mm for mm, loss in shells if loss > WRONG_DICE_LOSS))
    wrong = min((mm for mm in wrong_mm if mm > least), default=math.inf)
    right = max([ordinary_mm, *(mm for mm, loss in shells if loss <= RIGHT_DICE_LOSS and mm < wrong)])
    roomy = max(least + 0.6 * ordinary_mm / (1 if strays_mm else cases), MANGLED_MARGIN * right)
    return round(max(least, min(roomy, (right + wrong) / 2)), 3)


def _trials(spec: ModelSpec, backend: Backend, dataset: Dataset, case: Case, copies: Copies) -> Iterator[_Trial]:
    """The case itself; and, if both its mask and its label hold anything, those copies that the model would take."""

    def trial(change: str, scans: Sequence[Scan], truth: np.ndarray, unaltered_dice: float | None) -> _Trial:
        result = segment_scan(scans[0], spec, backend, others=scans[1:])
        dice, shell_mm = mean_dice(result.mask, truth, len(spec.labels)), result.models[0].shell_mm
        loss = 0 if unaltered_dice is None else unaltered_dice - dice
        millilitres = sum(result.volumes_ml.values())
        return _Trial(change, dice, loss, shell_mm, millilitres, removed_share(result), bool(result.reasons))

    scan, truth = dataset.read(case)
    scans = [scan, *dataset.read_others(case, scan)]
    yield (unaltered := trial("none", scans, truth, None))
    if not truth.any() or not unaltered.shell_mm:
        return
    for first, *rest in zip(*(copies(channel, truth, is_ct=spec.modality == "CT") for channel in scans), strict=True):
        try:
            check_suitable(first.scan, spec)
            yield trial(first.name, [copy.scan for copy in (first, *rest)], first.truth, unaltered.dice)
        except ScanError:
            continue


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
