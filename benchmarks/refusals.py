"""`python -m benchmarks.refusals`: how a model's refusals sort right masks from wrong, on altered copies of scans."""

import argparse
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from export.labelled.altered import mangled_copies, ordinary_copies
from export.labelled.dataset import Dataset
from export.labelled.metrics import dice
from runtime import ScanError, Segmenter, read_scan

WRONG_DICE, RIGHT_DICE = 0.8, 0.9
UNALTERED, NO_ORGAN = "unaltered", "no such organ"


class Trial(NamedTuple):
    """A scan that is refused before the network runs has no mask, so it counts as refused and empty."""

    case: str
    change: str
    dice: float
    is_empty: bool
    is_refused: bool


def try_scan(segmenter, case, change, scan, truth):
    try:
        result = segmenter.segment(scan, accept_implausible=True)
    except ScanError:
        return Trial(case, change, 0, is_empty=True, is_refused=True)
    return Trial(case, change, dice(result.mask > 0, truth > 0), not result.mask.any(), bool(result.reasons))


def trials(segmenter, dataset, cases, without_organ=()):
    for case in cases:
        scan, truth = dataset.read(case)
        yield try_scan(segmenter, case.name, UNALTERED, scan, truth)
        for copies in (ordinary_copies, mangled_copies):
            altered = copies(scan, truth, is_ct=dataset.modality == "CT")
            yield from (try_scan(segmenter, case.name, *copy) for copy in altered)
    for path in without_organ:
        scan = read_scan(path)
        yield try_scan(segmenter, path.name, NO_ORGAN, scan, np.zeros(scan.voxels.shape, np.uint8))


def figures(tried):
    """For each figure: the trials that count against it, and those that it is out of."""
    wrong = [trial for trial in tried if trial.dice < WRONG_DICE and not trial.is_empty]
    unaltered = [trial for trial in tried if trial.change == UNALTERED]
    right = [trial for trial in tried if trial.dice > RIGHT_DICE and not trial.is_empty]
    return {
        f"masks under a Dice of {WRONG_DICE} that were returned": ([t for t in wrong if not t.is_refused], wrong),
        "unaltered scans that were refused": ([t for t in unaltered if t.is_refused], unaltered),
        f"masks over a Dice of {RIGHT_DICE} that were refused": ([t for t in right if t.is_refused], right),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True, help="a labelled folder, whose test cases are altered")
    parser.add_argument("--no-organ", type=Path, nargs="*", default=[], help="phantoms, and scans of other body parts")
    arguments = parser.parse_args()
    dataset = Dataset.open(arguments.data)
    with Segmenter(arguments.model) as segmenter:
        tried = list(trials(segmenter, dataset, dataset.cases("Ts"), arguments.no_organ))
    print(f"{len(tried)} scans, of which {sum(trial.is_empty for trial in tried)} gave no mask or an empty one")
    for name, (against, among) in figures(tried).items():
        print(f"{name}: {len(against)} of {len(among)}")
        for change, count in Counter(trial.change for trial in against).items():
            scores = ", ".join(f"{trial.dice:.2f}" for trial in against if trial.change == change)
            print(f"  {count} x {change}: {scores}")


if __name__ == "__main__":
    main()
