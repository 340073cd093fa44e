"""A tiny labelled folder, and a recipe that trains on it in seconds."""

import json

import nibabel
import numpy as np

from tests.phantoms import phantom

QUICK = "width = 4\nbatch = 2\ndepth = 8\nkeep = 6\npatch = [16, 16]\nvalidate_every = 4\n"


def save(values, path, affine=None):
    path.parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values.T, np.diag([1.0, 1, 2, 1]) if affine is None else affine), path)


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
