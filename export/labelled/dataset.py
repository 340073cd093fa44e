"""A labelled folder in nnU-Net's or the Medical Segmentation Decathlon's layout."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from zlib import error as ZlibError

import nibabel
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from export.errors import TrainingError
from export.labelled.description import modality_of, read_description
from runtime.pipeline.channels import stored_like
from runtime.readers import read_scan
from runtime.scan import Scan
from runtime.scan.spaces import FLIP_RAS_LPS
from runtime.support.endings import VOLUME_ENDINGS

# The .img half of a pair is not a case of its own.
ENDINGS = tuple(ending for ending in VOLUME_ENDINGS if ".img" not in ending)


@dataclass(frozen=True)
class Case:
    """`others` are the files of further channels, unless `image` holds them all."""

    name: str
    image: Path
    label: Path
    others: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Dataset:
    """`labels` maps each foreground value of the label files to its name, in rising order.

    `patients` maps a case to its patient, where a patient has several. `channels` maps each channel's name to its
    modality, where there are several; `modality` is the first one's.
    """

    folder: Path
    modality: str
    labels: dict[int, str]
    patients: dict[str, str]
    channels: dict[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        described = read_description(folder / "dataset.json")
        names = described.channels
        modalities = tuple(map(modality_of, names))
        if len(set(names)) < len(names):
            names = tuple(f"{name}_{number}" for number, name in enumerate(names))
        channels = dict(zip(names, modalities, strict=True)) if len(names) > 1 else {}
        return cls(folder, modalities[0], described.labels, described.patients, channels)

    @property
    def modalities(self) -> tuple[str, ...]:
        return tuple(self.channels.values()) or (self.modality,)

    def cases(self, split: str = "Tr") -> list[Case]:
        image_folder, label_folder = self.folder / f"images{split}", self.folder / f"labels{split}"
        images, labels = scans_in(image_folder), scans_in(label_folder)
        cases = [self._claim_images(name, labels[name], images, image_folder) for name in sorted(labels)]
        if images:
            raise TrainingError(f"{images[min(images)]} has no counterpart in {label_folder}")
        if not cases:
            raise TrainingError(f"{image_folder} holds no scans ({', '.join(ENDINGS)})")
        return cases

    def _claim_images(self, name: str, label: Path, images: dict[str, Path], folder: Path) -> Case:
        """Takes the case's files out of `images`: nnU-Net's one for each channel, or the Decathlon's one for all."""
        if name in images:
            return Case(name, images.pop(name), label)
        stems = [f"{name}_{number:04}" for number in range(len(self.modalities))]
        if missing := [stem for stem in stems if stem not in images]:
            raise TrainingError(f"{label} has no counterpart in {folder}: {missing[0]} is missing")
        first, *others = map(images.pop, stems)
        return Case(name, first, label, tuple(others))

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
        """The first channel, and the mask."""
        image = self._read_channel(case, 0)
        return image, self.read_mask(case.label, image)

    def read_others(self, case: Case, image: Scan) -> list[Scan]:
        """The channels after the first, which is `image`, stored like it."""
        others = []
        for number in range(1, len(self.modalities)):
            scan = self._read_channel(case, number)
            voxels = _on_grid_of(image, scan, case.others[number - 1] if case.others else case.image)
            others.append(replace(scan, voxels=voxels, affine=image.affine, header=None))
        return others

    def _read_channel(self, case: Case, number: int) -> Scan:
        if self.channels and not case.others:
            return _read_volume(case.image, number, count=len(self.channels))
        return read_scan((case.image, *case.others)[number])

    def read_mask(self, path: Path, image: Scan) -> np.ndarray:
        """A label file in the image's storage order, with its values renumbered 1, 2, ... as a model's are."""
        values = read_like(path, image)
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


def read_like(path: Path, image: Scan) -> np.ndarray:
    """A file's values in the image's storage order."""
    return _on_grid_of(image, read_scan(path), path)


def _read_volume(path: Path, number: int, *, count: int) -> Scan:
    """One channel of a 4D NIfTI file."""
    try:
        image = nibabel.load(path)
        if not isinstance(image, nibabel.Nifti1Pair) or image.shape[3:] != (count,):
            raise TrainingError(f"{path} must be a NIfTI of {count} volumes, as dataset.json lists {count} channels")
        return read_scan(Scan(np.asarray(image.dataobj[..., number]).T, FLIP_RAS_LPS @ image.affine))
    except (ImageFileError, HeaderDataError, OSError, EOFError, ValueError, ZlibError) as error:
        raise TrainingError(f"cannot read {path}: {error}") from error


def _on_grid_of(image: Scan, scan: Scan, path: Path) -> np.ndarray:
    values = stored_like(scan, image)
    if values is None:
        raise TrainingError(f"{path} is not on its image's grid: size, spacing, origin or direction differs")
    return values
