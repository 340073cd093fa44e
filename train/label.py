"""Label a folder of scans with a model, as more cases for `slabseg train --extra`. Look at the labels first."""

import argparse
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from export.errors import TrainingError
from export.labelled.dataset import scans_in
from runtime.errors import ImplausibleError, ScanError
from runtime.scan import Scan
from runtime.segmenter import Segmenter
from runtime.support.command import MODEL_HELP, add_backend_options, backend_options, positive_number, run_command
from runtime.support.terminal import say
from runtime.writers.volume import write_volume


def main(argv: Sequence[str] | None = None, prog: str = "python -m train.label") -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("scans", type=Path, help="a folder of NIfTI, NRRD or MetaImage files")
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    parser.add_argument("--out", type=Path, required=True, help="a new folder, which gets nnU-Net's layout")
    parser.add_argument("--gap-mm", type=positive_number, help="drop pieces beyond such a gap from the main group")
    parser.add_argument("--fill-holes", action="store_true", help="fill each label's holes, slice by slice")
    add_backend_options(parser)
    return run_command(parser, _label, argv)


def _label(arguments: argparse.Namespace) -> None:
    out, paths = arguments.out, scans_in(arguments.scans)
    if not paths:
        raise TrainingError(f"{arguments.scans} holds no scans")
    if out.exists() and any(out.iterdir()):
        raise TrainingError(f"{out} is not empty, and its labels may have been corrected; choose another folder")
    with Segmenter(arguments.model, **backend_options(arguments)) as segmenter:
        _lay_out(out, segmenter)
        for name, path in paths.items():
            try:
                result = segmenter.segment(path)
            except (ScanError, ImplausibleError) as error:
                say(f"{name} is left out: {error}")
                continue
            mask = result.mask.copy()
            if arguments.gap_mm:
                _keep_main_group(mask, result.scan, arguments.gap_mm)
            if arguments.fill_holes:
                _fill_holes(mask)
            _copy_scan(path, result.scan, out / "imagesTr" / f"{name}.nii.gz")
            write_volume(result.scan, mask[None], out / "labelsTr" / f"{name}.nii.gz")
            say(f"{name}: {np.count_nonzero(mask) * result.scan.voxel_ml:.0f} ml")


def _lay_out(out: Path, segmenter: Segmenter) -> None:
    spec = segmenter.model.spec
    for folder in ("imagesTr", "labelsTr"):
        (out / folder).mkdir(parents=True)
    description = {
        "description": f"Model-labelled by {spec.name}, SHA-256 {segmenter.model.sha256}",
        "channel_names": {"0": spec.modality},
        "labels": {"background": 0} | dict(zip(spec.labels, spec.values, strict=True)),
    }
    (out / "dataset.json").write_text(json.dumps(description, indent=1))


def _copy_scan(source: Path, scan: Scan, target: Path) -> None:
    """Other formats may keep their voxels in a second file."""
    if source.name.lower().endswith(".nii.gz"):
        shutil.copyfile(source, target)
    else:
        write_volume(scan, scan.voxels[None], target)


def _keep_main_group(mask: np.ndarray, scan: Scan, gap_mm: float) -> None:
    reach = [2 * round(gap_mm / 2 / mm) + 1 for mm in scan.spacing[::-1]]
    groups, _ = ndimage.label(ndimage.maximum_filter(mask > 0, reach))
    mask[groups != np.bincount(groups[mask > 0], minlength=1).argmax()] = 0


def _fill_holes(mask: np.ndarray) -> None:
    for plane in mask:
        for value in np.unique(plane[plane > 0]):
            plane[ndimage.binary_fill_holes(plane == value) & (plane == 0)] = value


if __name__ == "__main__":
    raise SystemExit(main())
