"""`python -m train.evaluate`: score a model through the real runtime, or a folder of masks, on each scan's own grid."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from export.errors import TrainingError
from export.labelled.dataset import Case, Dataset, scans_in
from export.labelled.metrics import SURFACE_TOLERANCE_MM, all_metrics
from runtime.scan import Scan
from runtime.scan.axes import nearest_axes
from runtime.segmenter import Segmenter
from runtime.support.command import MODEL_HELP, add_backend_options, backend_options, positive_number, run_command
from train.plots import plot_errors
from train.scores import Score, compare, read_dice, summarise, write_scores

# Gives a case's mask and, if it has them, its probabilities.
Predictor = Callable[[Case, Scan], tuple[np.ndarray, np.ndarray | None]]
OVERLAYS = 3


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
    add_backend_options(parser)
    return run_command(parser, _evaluate, argv)


def _evaluate(arguments: argparse.Namespace) -> None:
    dataset = Dataset.open(arguments.data)
    cases = dataset.cases(arguments.split)
    others = read_dice(arguments.against) if arguments.against else None
    if arguments.masks:
        predict = from_folder(arguments.masks, dataset, cases)
    else:
        predict = from_segmenter(Segmenter(arguments.model, **backend_options(arguments)), dataset)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    scores = score_cases(dataset, cases, predict, arguments.tolerance_mm)
    print_summary(scores)
    if arguments.out:
        write_scores(scores, arguments.out)
        _plot_worst(dataset, cases, scores, predict, arguments.out)
    if others is not None:
        for label, (gain, p) in compare(scores, others).items():
            print(f"{label}: Dice {gain:+.4f} against the other run, Wilcoxon p = {p:.3g}")


def from_segmenter(segmenter: Segmenter, dataset: Dataset) -> Predictor:
    ours, theirs = segmenter.model.spec.labels, list(dataset.labels.values())
    if sorted(ours) != sorted(theirs) and not len(ours) == len(theirs) == 1:
        raise TrainingError(f"the model's labels ({', '.join(ours)}) are not the data's ({', '.join(theirs)})")
    order = [ours.index(name) if name in ours else 0 for name in theirs]
    renumbered = np.argsort([-1, *order]).astype(np.uint8)

    def predict(_: Case, scan: Scan) -> tuple[np.ndarray, np.ndarray | None]:
        result = segmenter.segment(scan, probabilities=True)
        assert result.probabilities is not None
        return renumbered[result.mask], result.probabilities[order]

    return predict


def from_folder(folder: Path, dataset: Dataset, cases: list[Case]) -> Predictor:
    masks = scans_in(folder)
    if missing := [case.name for case in cases if case.name not in masks]:
        raise TrainingError(f"{folder} has no mask for {', '.join(missing[:5])}")
    return lambda case, scan: (dataset.read_mask(masks[case.name], scan), None)


def score_cases(
    dataset: Dataset, cases: list[Case], predict: Predictor, tolerance_mm: float = SURFACE_TOLERANCE_MM
) -> list[Score]:
    scores = []
    for case in cases:
        scan, truth = dataset.read(case)
        mask, probabilities = predict(case, scan)
        axial = nearest_axes(scan.affine)[0][0]
        for value, label in enumerate(dataset.labels.values(), start=1):
            probability = None if probabilities is None else probabilities[value - 1]
            metrics = all_metrics(mask == value, truth == value, scan.affine, axial, probability, tolerance_mm)
            scores.append(Score(case.name, label, metrics))
            print(
                f"{case.name:24} {label:16} Dice {metrics['dice']:.4f}  HD95 {metrics['hd95_mm']:5.1f} mm", flush=True
            )
    return scores


def print_summary(scores: list[Score]) -> None:
    for label, metrics in summarise(scores).items():
        print(f"\n{label:24} {'mean':>9} {'deviation':>9} {'worst':>9}")
        for name, row in metrics.items():
            numbers = (
                f"{'-':>9}" if row[key] is None else f"{row[key]:9.4f}" for key in ("mean", "deviation", "worst")
            )
            undefined = f", undefined for {row['undefined']} case(s)" if row["undefined"] else ""
            print(f"  {name:22} {' '.join(numbers)}  {row['worst_case'] or ''}{undefined}")


def _plot_worst(dataset: Dataset, cases: list[Case], scores: list[Score], predict: Predictor, folder: Path) -> None:
    means = {case: np.mean([s.metrics["dice"] for s in scores if s.case == case.name]) for case in cases}
    for rank, case in enumerate(sorted(cases, key=means.__getitem__)[:OVERLAYS], start=1):
        scan, truth = dataset.read(case)
        title = f"{case.name}, Dice {means[case]:.4f}"
        plot_errors(scan, predict(case, scan)[0], truth, title, folder / f"worst-{rank}.png")


if __name__ == "__main__":
    raise SystemExit(main())
