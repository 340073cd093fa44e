"""Pictures of a run's curves and of a model's errors."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from runtime.pipeline.window import sample_voxels
from runtime.scan import Scan
from runtime.scan.axes import nearest_axes, reorient
from runtime.support.files import atomic_output


def plot_curves(history: list[dict[str, float]], path: Path) -> None:
    figure = Figure((9, 3.2), layout="constrained")
    for axes, key, title in zip(
        figure.subplots(1, 2), ("loss", "dice"), ("Training loss", "Validation Dice"), strict=True
    ):
        rows = [row for row in history if key in row]
        axes.plot([row["step"] for row in rows], [row[key] for row in rows], marker=".")
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    _save(figure, path)


def plot_errors(scan: Scan, predicted: np.ndarray, truth: np.ndarray, title: str, path: Path) -> None:
    """In each of the three directions, the plane with the most wrong voxels."""
    directions = nearest_axes(scan.affine)
    image, predicted, truth = (reorient(volume, directions) for volume in (scan.voxels, predicted, truth))
    mm = [scan.spacing[2 - stored] for stored, _ in directions]
    low, high = np.percentile(sample_voxels(image), (1, 99.5))
    figure, wrong = Figure((12, 4.5), layout="constrained"), predicted != truth
    for axis, axes in enumerate(figure.subplots(1, 3)):
        rows, columns = (other for other in range(3) if other != axis)
        plane: tuple[Any, ...] = (*[slice(None)] * axis, int(wrong.sum(axis=(rows, columns)).argmax()))
        axes.imshow(image[plane], "gray", vmin=low, vmax=high, aspect=mm[rows] / mm[columns])
        for mask, colour in ((truth[plane], "lime"), (predicted[plane], "red")):
            for value in np.unique(mask[mask > 0]) if min(mask.shape) > 1 else ():
                axes.contour(mask == value, [0.5], colors=colour, linewidths=0.8)
        if axis:
            axes.invert_yaxis()
        axes.set_axis_off()
    figure.suptitle(f"{title}. Green: label. Red: prediction.", parse_math=False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic_output(path) as partial:
        figure.savefig(partial, format="png", dpi=110)
