"""A comparison's scores as Markdown."""

import json

import numpy as np
from scipy.stats import wilcoxon

from train.scores import read_dice


def format_table(trial, entries):
    splits = trial.held_out()
    dice = {split: [_dice_by_case(trial.results(entry) / split) for entry in entries] for split in splits}
    pooled = np.hstack(list(dice.values()))
    header = [f"{split.capitalize()} Dice ({len(cases)})" for split, cases in splits.items()]
    rows = [["Entry", "Minutes", "Steps", *header, "Worst case", "p", "Seconds a scan"]]
    rows.append(["---"] * len(rows[0]))
    for number, entry in enumerate(entries):
        facts = json.loads((trial.results(entry) / "facts.json").read_text())
        gains = pooled[number] - pooled[0]
        means = [f"{np.mean(dice[split][number]):.4f}" for split in splits]
        p = f"{wilcoxon(gains).pvalue:.2g}" if gains.any() else ""
        training = f"{facts['minutes']:.1f}", f"{facts['steps']:,}"
        rows.append([entry.title, *training, *means, f"{pooled[number].min():.3f}", p, f"{facts['seconds']:.3g}"])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _dice_by_case(folder):
    """Each is the mean over the labels."""
    by_case = {}
    for (case, _), dice in read_dice(folder).items():
        by_case.setdefault(case, []).append(dice)
    return [np.mean(values) for values in by_case.values()]
