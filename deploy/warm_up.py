"""Compile the shipped models and the kernels for this machine, so that the first study need not wait for that."""

import numpy as np

from runtime import Scan, Segmenter, read_scan
from runtime.model.file import Model
from runtime.sample import SAMPLE

# The kernels are compiled for each type of voxel.
VOXEL_TYPES = {"CT": (np.int16, np.float32), "MR": (np.uint8, np.int16, np.uint16, np.float32)}


def main() -> None:
    head = read_scan(SAMPLE)
    for name in Model.shipped():
        with Segmenter(name) as segmenter:
            modality = segmenter.model.spec.modality
            voxels = head.voxels if modality == "MR" else np.where(head.voxels > 20, head.voxels.astype(int), -1000)
            for voxel_type in VOXEL_TYPES[modality]:
                scan = Scan(voxels.astype(voxel_type), head.affine, modality=modality)
                segmenter.segment(scan, accept_implausible=True).to_bytes("preview")


if __name__ == "__main__":
    main()
