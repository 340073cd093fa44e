"""A labelled folder in nnU-Net's or the Medical Segmentation Decathlon's layout."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from export.errors import TrainingError
from runtime.readers import read_scan
from runtime.scan import Scan
from runtime.scan.axes import nearest_axes, reorient
from runtime.support.endings import VOLUME_ENDINGS

# The .img half of a pair is not a case of its own.
ENDINGS = tuple(ending for ending in VOLUME_ENDINGS if ".img" not in ending)
GRID_TOLERANCE_VOXELS = 0.1


@dataclass(frozen=True)
class Case:
    name: str
    image: Path
    label: Path


@dataclass(frozen=True)
class Dataset:
    """`labels` maps each foreground value of the label files to its name, in rising order.

    `patients` maps a case to its patient, where a patient has several.
    """

    folder: Path
    modality: str
    labels: dict[int, str]
    patients: dict[str, str]

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        path = folder / "dataset.json"
        try:
            description = json.loads(path.read_bytes())
            channels = list((description.get("channel_names") or description["modality"]).values())
            # nnU-Net maps names to values, and the Decathlon values to names.
            pairs = description["labels"].items()
            values_first = all(key.isdigit() for key, _ in pairs) and not all(str(v).isdigit() for _, v in pairs)
            labels = {int(key if values_first else value): str(value if values_first else key) for key, value in pairs}
            patients = {case: str(patient) for case, patient in description.get("patients", {}).items()}
        except OSError as error:
            raise TrainingError(f"cannot read {path}: {error.strerror}") from error
        except KeyError as error:
            raise TrainingError(f'{path} must have "channel_names" (or "modality") and "labels"') from error
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise TrainingError(f"{path} is not valid JSON with one whole number for each label: {error}") from error
        if len(channels) != 1:
            raise TrainingError(f"{path} lists {len(channels)} image channels, and a model takes one")
        if len(labels) != len(pairs) or not any(labels) or min(labels) < 0:
            raise TrainingError(f"{path} must give each label a value of its own, with one or more above 0")
        if "ignore" in labels.values():
            raise TrainingError(f'{path} has an "ignore" label, and partly labelled scans are not supported')
        modality = str(channels[0]).strip().upper()
        modality = "MR" if modality.startswith(("MR", "T1", "T2", "FLAIR")) else modality
        return cls(folder, modality, {value: labels[value] for value in sorted(labels) if value}, patients)

    def cases(self, split: str = "Tr") -> list[Case]:
        images, labels = scans_in(self.folder / f"images{split}"), scans_in(self.folder / f"labels{split}")
        images = {name if name in labels else name.removesuffix("_0000"): path for name, path in images.items()}
        for name in sorted(images.keys() ^ labels.keys()):
            present, missing = (images[name], "labels") if name in images else (labels[name], "images")
            raise TrainingError(f"{present} has no counterpart in {self.folder / (missing + split)}")
        if not images:
            raise TrainingError(f"{self.folder / f'images{split}'} holds no scans ({', '.join(ENDINGS)})")
        return [Case(name, images[name], labels[name]) for name in sorted(images)]

    def split(self, share: float, seed: int, fold: int = 0, folds: int | None = None) -> tuple[list[Case], list[Case]]:
        """Training and validation cases, which share no patient: a random share, or one of several folds."""
        cases = self.cases()
        if unknown := self.patients.keys() - {case.name for case in cases} - self._test_names():
            raise TrainingError(f'"patients" in dataset.json names {min(unknown)}, which is not a case')
        patient = {case: self.patients.get(case.name, case.name) for case in cases}
        shuffled = np.random.default_rng(seed).permutation(sorted(set(patient.values()))).tolist()
        if len(shuffled) < (folds or 2):
            raise TrainingError(f"training and validation need {folds or 2} or more patients, not {len(shuffled)}")
        count = min(max(1, round(len(shuffled) * share)), len(shuffled) - 1)
        held_out = set(shuffled[fold::folds] if folds else shuffled[:count])
        return [c for c in cases if patient[c] not in held_out], [c for c in cases if patient[c] in held_out]

    def _test_names(self) -> set[str]:
        folder = self.folder / "labelsTs"
        return set(scans_in(folder)) if folder.is_dir() else set()

    def read(self, case: Case) -> tuple[Scan, np.ndarray]:
        image = read_scan(case.image)
        return image, self.read_mask(case.label, image)

    def read_mask(self, path: Path, image: Scan) -> np.ndarray:
        """A label file in the image's storage order, with its values renumbered 1, 2, ... as a model's are."""
        values = _stored_like(read_scan(path), image)
        if values is None:
            raise TrainingError(f"{path} is not on its image's grid: size, spacing, origin or direction differs")
        mask = np.zeros(values.shape, np.uint8)
        for number, value in enumerate(self.labels, start=1):
            mask[values == value] = number
        if np.count_nonzero(mask) != np.count_nonzero(values):
            stray = values[(mask == 0) & (values != 0)][0]
            raise TrainingError(f"{path} holds the value {stray}, which dataset.json does not declare")
        return mask


def scans_in(folder: Path) -> dict[str, Path]:
    """Scan files by case name. Hidden files, such as the ._ twins in the Decathlon's archives, are passed over."""
    if not folder.is_dir():
        raise TrainingError(f"the folder {folder} is missing")
    found: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*")):
        for ending in ENDINGS:
            if path.name.lower().endswith(ending) and found.setdefault(path.name[: -len(ending)], path) != path:
                raise TrainingError(f"{folder} holds the case {path.name[: -len(ending)]} twice")
    return found


def _stored_like(label: Scan, image: Scan) -> np.ndarray | None:
    """The label's voxels in the image's axis order, or None if the two grids differ in space."""
    to_image = np.linalg.inv(image.affine) @ label.affine
    axes = nearest_axes(to_image)
    values = reorient(label.voxels, axes)
    exact = np.diag([0.0, 0, 0, 1])
    for axis, (stored, flipped) in enumerate(axes):
        exact[2 - axis, 2 - stored] = -1 if flipped else 1
        exact[2 - axis, 3] = values.shape[axis] - 1 if flipped else 0
    drift = np.abs(to_image - exact) @ [*label.voxels.shape[::-1], 1]
    return values if values.shape == image.voxels.shape and drift.max() <= GRID_TOLERANCE_VOXELS else None
