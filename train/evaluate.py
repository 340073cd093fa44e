"""Score a model through the real runtime, or a folder of masks, on each scan's own grid."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from export.errors import TrainingError
from export.labelled.dataset import Case, Dataset, scans_in
from export.labelled.metrics import SURFACE_TOLERANCE_MM, all_metrics
from runtime.errors import ScanError
from runtime.scan import Scan
from runtime.scan.axes import nearest_axes
from runtime.segmenter import Segmenter
from runtime.support.command import MODEL_HELP, add_backend_options, backend_options, positive_number, run_command
from runtime.support.terminal import say
from train.plots import plot_errors
from train.scores import Score, compare, read_dice, refusals, summarise, write_scores

OVERLAYS = 3


class Prediction(NamedTuple):
    """A refused scan has the mask that the model drew, or an empty one if the model did not run."""

    mask: np.ndarray
    probabilities: np.ndarray | None = None
    refused: str = ""


Predictor = Callable[[Case, Scan], Prediction]


def main(argv: Sequence[str] | None = None, prog: str = "python -m train.evaluate") -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help=MODEL_HELP)
    source.add_argument("--masks", type=Path, help="a folder of another tool's masks, named like the labels")
    parser.add_argument("--data", type=Path, required=True, help="an nnU-Net or Decathlon folder")
    parser.add_argument("--split", choices=("Ts", "Tr"), default="Ts")
    parser.add_argument("--out", type=Path, help="a folder for scores.csv, scores.json and the worst cases' overlays")
    parser.add_argument("--against", type=Path, help="another run's scores.json, for a Wilcoxon test of Dice")
    parser.add_argument("--tolerance-mm", type=positive_number, default=SURFACE_TOLERANCE_MM, help="of surface Dice")
    parser.add_argument("--no-probabilities", action="store_true", help="skip the second run, for the ROC area")
    add_backend_options(parser)
    return run_command(parser, _evaluate, argv)


def _evaluate(arguments: argparse.Namespace) -> None:
    dataset = Dataset.open(arguments.data)
    cases = dataset.cases(arguments.split)
    others = read_dice(arguments.against) if arguments.against else None
    if arguments.masks:
        predict = from_folder(arguments.masks, dataset, cases)
    else:
        segmenter = Segmenter(arguments.model, **backend_options(arguments))
        predict = from_segmenter(segmenter, dataset, probabilities=not arguments.no_probabilities)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    scores = score_cases(dataset, cases, predict, arguments.tolerance_mm)
    print_summary(scores)
    if arguments.out:
        write_scores(scores, arguments.out)
        _plot_worst(dataset, cases, scores, predict, arguments.out)
    if others is not None:
        for label, (gain, p) in compare(scores, others).items():
            say(f"{label}: Dice {gain:+.4f} against the other run, Wilcoxon p = {p:.3g}")


def from_segmenter(segmenter: Segmenter, dataset: Dataset, *, probabilities: bool = True) -> Predictor:
    spec, theirs = segmenter.model.spec, list(dataset.labels.values())
    if sorted(spec.labels) != sorted(theirs) and not len(spec.labels) == len(theirs) == 1:
        raise TrainingError(f"the model's labels ({', '.join(spec.labels)}) are not the data's ({', '.join(theirs)})")
    channels = tuple(dataset.channels)
    reordered = channels != spec.channel_names and sorted(channels) == sorted(spec.channel_names)
    if reordered or len(spec.inputs) != len(dataset.modalities):
        raise TrainingError(f"the data must have the model's channels, in order: {', '.join(spec.channel_names)}")
    order = [spec.labels.index(name) if name in spec.labels else 0 for name in theirs]
    renumbered = np.zeros(max(spec.values) + 1, np.uint8)
    renumbered[np.take(spec.values, order)] = range(1, len(order) + 1)

    def predict(case: Case, scan: Scan) -> Prediction:
        source = [scan, *dataset.read_others(case, scan)] if dataset.channels else scan
        try:
            result = segmenter.segment(source, accept_implausible=True)
        except ScanError as error:
            return Prediction(np.zeros(scan.voxels.shape, np.uint8), refused=str(error))
        prediction = Prediction(renumbered[result.mask], refused="; ".join(result.reasons))
        if not probabilities:
            return prediction
        # Asking for probabilities turns skipping off, so the mask that users get needs a run of its own.
        maps = segmenter.segment(source, probabilities=True, accept_implausible=True).probabilities
        assert maps is not None
        return prediction._replace(probabilities=maps[order])

    return predict


def from_folder(folder: Path, dataset: Dataset, cases: list[Case]) -> Predictor:
    masks = scans_in(folder)
    if missing := [case.name for case in cases if case.name not in masks]:
        raise TrainingError(f"{folder} has no mask for {', '.join(missing[:5])}")
    return lambda case, scan: Prediction(dataset.read_mask(masks[case.name], scan))


def score_cases(
    dataset: Dataset, cases: list[Case], predict: Predictor, tolerance_mm: float = SURFACE_TOLERANCE_MM
) -> list[Score]:
    scores = []
    for case in cases:
        scan, truth = dataset.read(case)
        mask, probabilities, refused = predict(case, scan)
        for value, label in enumerate(dataset.labels.values(), start=1):
            metrics = all_metrics(
                mask == value,
                truth == value,
                scan.affine,
                slice_axis=nearest_axes(scan.affine)[0][0],
                probability=None if probabilities is None else probabilities[value - 1],
                tolerance_mm=tolerance_mm,
            )
            scores.append(Score(case.name, label, metrics, refused))
            say(
                f"{case.name:24} {label:16} Dice {metrics['dice']:.4f}  HD95 {metrics['hd95_mm']:5.1f} mm"
                f"  volume {metrics['volume_error_percent']:+5.1f}%"
            )
        if refused:
            say(f"{case.name} is refused: {refused}")
    return scores


def print_summary(scores: list[Score]) -> None:
    for label, metrics in summarise(scores).items():
        say(f"\n{label:24} {'mean':>9} {'deviation':>9} {'worst':>9}")
        for name, row in metrics.items():
            numbers = (
                f"{'-':>9}" if row[key] is None else f"{row[key]:9.4f}" for key in ("mean", "deviation", "worst")
            )
            undefined = f", undefined for {row['undefined']} case(s)" if row["undefined"] else ""
            say(f"  {name:22} {' '.join(numbers)}  {row['worst_case'] or ''}{undefined}")
    refused, cases = len(refusals(scores)), len({score.case for score in scores})
    say(f"\n{refused} of {cases} case(s) refused" + (", and counted in these figures" if refused else ""))


def _plot_worst(dataset: Dataset, cases: list[Case], scores: list[Score], predict: Predictor, folder: Path) -> None:
    means = {case: np.mean([s.metrics["dice"] for s in scores if s.case == case.name]) for case in cases}
    for rank, case in enumerate(sorted(cases, key=means.__getitem__)[:OVERLAYS], start=1):
        scan, truth = dataset.read(case)
        title = f"{case.name}, Dice {means[case]:.4f}"
        plot_errors(scan, predict(case, scan).mask, truth, title, folder / f"worst-{rank}.png")


if __name__ == "__main__":
    raise SystemExit(main())
