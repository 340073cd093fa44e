"""The walk-through in the manual's page on outputs, as it is printed."""

import re
import shlex
import sys
import zipfile

import numpy as np
import pydicom

from runtime import Scan, read_scan
from runtime.sample import SAMPLE
from tests.dicom_series import save_series, series_of
from tests.processes import ROOT, run


def test_a_brain_for_the_pacs_and_the_printer(tmp_path):
    blocks = dict(re.findall(r"```(csv|sh)\n(.*?)```", (ROOT / "docs" / "outputs.md").read_text("utf-8"), re.DOTALL))
    head = read_scan(SAMPLE)
    save_series(series_of(Scan(head.voxels.astype(np.int16), head.affine), Modality="MR"), tmp_path / "head")
    (tmp_path / "labels.csv").write_text(blocks["csv"])

    done = run(sys.executable, "-m", "runtime", *shlex.split(blocks["sh"].replace("\\\n", ""))[1:], cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    seg, report, capture = (pydicom.dcmread(tmp_path / f"{name}.dcm") for name in ("seg", "sr", "preview"))
    assert all(each.SeriesNumber == 500 and "Brain volume" in each.SeriesDescription for each in (seg, report, capture))
    (evidence,) = report.CurrentRequestedProcedureEvidenceSequence
    assert evidence.ReferencedSeriesSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID == seg.SOPInstanceUID
    assert (capture.pixel_array == (0x40, 0xC0, 0xFF)).all(axis=2).sum() > 1000
    assert b'displaycolor="#40C0FF"' in zipfile.ZipFile(tmp_path / "brain.3mf").read("3D/3dmodel.model")
