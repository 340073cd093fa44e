"""A tiny labelled folder, and a recipe that trains on it in seconds."""

import json

import nibabel
import numpy as np

from runtime import read_scan
from tests.phantoms import phantom

QUICK = "width = 4\nbatch = 2\ndepth = 8\nkeep = 6\npatch = [16, 16]\nvalidate_every = 4\n"


def save(values, path, affine=None):
    path.parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values.T, np.diag([1.0, 1, 2, 1]) if affine is None else affine), path)


def options(data, out, *more):
    return ["--data", str(data), "--out", str(out), "--recipe", str(data / "quick.toml"), *map(str, more)]


def describe(data, **fields):
    """Change some of dataset.json."""
    path = data / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def make_ct_data(folder, labels=("liver",)):
    """The same cases in Hounsfield units. One label covers the whole body."""
    make_data(folder)
    describe(folder, channel_names={"0": "CT"}, labels=dict(zip(labels, (1, 4), strict=False)))
    for path in folder.glob("images*/*"):
        save(read_scan(path).voxels * 2 - 100, path)
    for path in folder.glob("labels*/*") if len(labels) == 1 else ():
        save(read_scan(path).voxels.clip(max=1), path)
    (folder / "quick.toml").write_text("patch = [16, 16]\nbatch = 2\n")
    return folder


def make_data(folder):
    """A body with a brighter top, labelled 1 and 4."""
    folder.mkdir()
    description = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "body": 1, "=top": 4}}
    (folder / "dataset.json").write_text(json.dumps(description))
    for number, split in enumerate(["Tr"] * 4 + ["Ts"] * 2):
        label = (phantom((12 + number, 18, 17)).voxels > 0).astype(np.uint8)
        label[(4, 8, 6, 7, 7, 8)[number] :] *= 4  # It moves, so that only brightness tells the labels apart.
        image = np.sqrt(label, dtype=np.float32) * 50 + np.random.default_rng(number).normal(9, 2, label.shape)
        save(image.astype(np.int16), folder / f"images{split}" / f"case{number}_0000.nii.gz")
        save(label, folder / f"labels{split}" / f"case{number}.nii.gz")
    (folder / "quick.toml").write_text(QUICK)
    return folder
