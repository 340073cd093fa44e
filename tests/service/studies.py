"""Studies to send, and the check of what comes back."""

import highdicom
import numpy as np
from pydicom import uid
from pydicom.dataset import FileMetaDataset

from runtime import Scan
from tests.dicom_series import dataset_of, series_of
from tests.phantoms import phantom

SCAN = phantom((9, 20, 24))
TOO_LARGE = phantom((9, 20, 24), spacing=(5, 5, 5))
PRIVATE_WORDS = ("Quill", "Ottoline", "MRN-77120", "19510203", uid.PYDICOM_ROOT_UID)
RESULT_KINDS = ["OT", "SEG", "SR"]


def blank(scan):
    return Scan(np.zeros_like(scan.voxels), scan.affine)


def dose_report(study_uid):
    report = dataset_of(
        SOPClassUID=uid.XRayRadiationDoseSRStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="SR",
        PatientName="Quill^Ottoline",
        PatientID="MRN-77120",
        StudyInstanceUID=study_uid,
        SeriesInstanceUID=uid.generate_uid(),
        SeriesNumber=501,
        SeriesDescription="Dose report",
    )
    report.file_meta = FileMetaDataset(dataset_of(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    return report


class Study:
    """A scout, a thick arterial phase, a thin venous one, and a dose report."""

    def __init__(self):
        self.uid = uid.generate_uid()
        self.thick_scan, self.thin_scan = phantom((6, 20, 24), (1.1, 0.9, 5)), phantom((12, 20, 24), (1.1, 0.9, 2.5))
        localiser = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
        self.scout = self._series(phantom((1, 20, 24)), 1, "Topogram", ImageType=localiser)
        self.arterial = self._series(self.thick_scan, 2, "Abdomen arterial")
        self.venous = self._series(self.thin_scan, 3, "Abdomen venous")
        self.instances = [*self.scout, *self.arterial, *self.venous, dose_report(self.uid)]

    def _series(self, scan, number, description, **tags):
        return series_of(scan, StudyInstanceUID=self.uid, SeriesNumber=number, SeriesDescription=description, **tags)


def mask_in(seg, series):
    uids = [dataset.SOPInstanceUID for dataset in series]
    reader = highdicom.seg.Segmentation.from_dataset(seg)
    options = {"ignore_spatial_locations": True, "assert_missing_frames_are_empty": True}
    return reader.get_pixels_by_source_instance(uids, **options)[..., 0] > 0


def assert_results_of(scan, series, results):
    """Exactly one SEG, one SR and one preview, and the SEG has the scan's right mask."""
    assert sorted(result.Modality for result in results) == RESULT_KINDS
    assert len({result.SeriesInstanceUID for result in results}) == len(RESULT_KINDS)
    assert {result.PatientID for result in results} == {series[0].PatientID}
    seg = next(result for result in results if result.Modality == "SEG")
    np.testing.assert_array_equal(mask_in(seg, series), scan.voxels > 50)
