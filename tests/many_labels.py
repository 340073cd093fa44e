"""Results with labels of a test's own choosing, and TotalSegmentator's example."""

import re
from dataclasses import replace

import nibabel
import numpy as np

from runtime import read_scan
from runtime.pipeline.clean_up import remeasure
from runtime.pipeline.warnings import mask_warnings
from runtime.segmentation import Organ
from tests.phantoms import phantom, threshold_result


def labelled_result(scan, mask, names):
    """`names` are by mask value."""
    template = threshold_result(phantom(), {"model_sha256": "ab" * 32}, name="abdomen")
    mask, slices = mask.astype(np.uint8, copy=False), range(len(mask))
    empty = {"model": "abdomen", "voxels": 0, "components": 0, "cut_off": False, "box": None}
    organs = remeasure(mask, [Organ(value=value, name=name, **empty) for value, name in names.items()], slices)
    result = replace(template, scan=scan, mask=mask, organs=organs, slices=slices)
    return replace(result, warnings=list(mask_warnings(result)))


def example_with_117_labels(shared):
    """A CT at 3 mm, a model's mask of it, and the labels' names by value."""
    path = shared / "models" / "example_117_labels.nii.gz"
    table = nibabel.load(path).header.extensions[0].get_content().decode()
    names = {int(value): name for value, name in re.findall(r'Key="(\d+)".*?CDATA\[(.*?)\]', table)}
    scan = read_scan(shared / "data" / "spine" / "imagesTr" / "totalseg_example.nii.gz")
    return replace(scan, modality="CT"), read_scan(path).voxels.astype(np.uint8), names
