"""Tables of metrics by case and class: their summary, their files, and the comparison of two."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import wilcoxon

from export.errors import TrainingError
from runtime.support.files import atomic_output
from runtime.support.spreadsheet import write_csv

BEST_AT_ZERO = ("voe", "average_hausdorff_mm", "hd95_mm", "volume_error_percent")


@dataclass(frozen=True)
class Score:
    """`refused` is why the model would not have returned this case's mask, if so."""

    case: str
    label: str
    metrics: dict[str, float]
    refused: str = ""


def summarise(scores: list[Score]) -> dict[str, dict[str, dict[str, Any]]]:
    """For each class and metric: mean, sample deviation and worst case, over the cases where it is defined."""
    summary: dict[str, dict[str, dict[str, Any]]] = {score.label: {} for score in scores}
    for label, by_metric in summary.items():
        for metric in scores[0].metrics:
            every = {score.case: score.metrics[metric] for score in scores if score.label == label}
            defined = {case: value for case, value in every.items() if not math.isnan(value)}
            values = list(defined.values())
            badness = {case: abs(value) if metric in BEST_AT_ZERO else -value for case, value in defined.items()}
            worst = max(badness, key=badness.__getitem__, default=None)
            by_metric[metric] = {
                "mean": float(np.mean(values)) if values else None,
                "deviation": float(np.std(values, ddof=1)) if len(values) > 1 else None,
                "worst": defined[worst] if worst else None,
                "worst_case": worst,
                "undefined": len(every) - len(defined),
            }
    return summary


def refusals(scores: list[Score]) -> dict[str, str]:
    """The reason for each case that was refused."""
    return {score.case: score.refused for score in scores if score.refused}


def write_scores(scores: list[Score], folder: Path) -> None:
    """`scores.csv` and `scores.json`. An undefined metric is an empty cell, or null."""
    rows = [{name: None if math.isnan(value) else value for name, value in s.metrics.items()} for s in scores]
    cases = [
        {"case": s.case, "label": s.label, **row, "refused": s.refused} for s, row in zip(scores, rows, strict=True)
    ]
    write_csv(folder / "scores.csv", list(cases[0]), (case.values() for case in cases))
    with atomic_output(folder / "scores.json") as partial:
        partial.write_text(
            json.dumps({"summary": summarise(scores), "refused": refusals(scores), "cases": cases}, indent=1)
        )


def read_dice(path: Path) -> dict[tuple[str, str], float]:
    """Dice by (case, label), from a `scores.json` or the folder that holds one."""
    path = path / "scores.json" if path.is_dir() else path
    try:
        return {(row["case"], row["label"]): float(row["dice"]) for row in json.loads(path.read_bytes())["cases"]}
    except (ValueError, KeyError, TypeError) as error:
        raise TrainingError(f"{path} is not a scores.json of slabseg evaluate") from error


def compare(scores: list[Score], others: dict[tuple[str, str], float]) -> dict[str, tuple[float, float]]:
    """For each class: the mean gain in Dice over the other run, and the two-sided Wilcoxon signed-rank p."""
    if {(score.case, score.label) for score in scores} != others.keys():
        raise TrainingError("the two runs were scored on different cases or labels, so they cannot be paired")
    gains: dict[str, list[float]] = {}
    for score in scores:
        gains.setdefault(score.label, []).append(score.metrics["dice"] - others[score.case, score.label])
    return {label: (float(np.mean(g)), float(wilcoxon(g).pvalue) if any(g) else 1.0) for label, g in gains.items()}
